// A product on the split engine with fused conversion, which splits the windows in registers
// unless they are presplit.
// loading.py describes the ways in which they get to shared memory.
#pragma once

#include "cast_operand.cuh"
#include "gather.cuh"
#include "scatter.cuh"
#include "split_fused_sm90.cuh"

namespace tsr::convolution {

using split_fused::SharedStorage;
static_assert(kStageBytes == sizeof(split_fused::Stage::b));

struct PhaseMaps {
  cute::TmaDescriptor of[kMapsPerKernel];
};

// With one tap and contiguous pixels, a lane copies four pixels of every fourth channel.
TSR_DEVICE void copy_pointwise(Part const& part, int pixel, int channel, float* box) {
  Windows const& w = part.params.windows;
  int const lane = threadIdx.x % 32, line = lane / 8;
  Pixel const own(part.phase, pixel + lane % 8 * 4);
  int const channels = own.exists ? w.channels - channel - line : 0;
  float const* const from = w.source.data + offset_in(w.source, own.image, channel + line, own.at);
#pragma unroll
  for (int i = 0; i < kLine; i += 4) {
    cp_async_if_less<16>(shared_address(box) + swizzle_128b(line + i, lane % 8 * 4),
                         from + int64_t(i) * w.source.second, i, channels);
  }
}

// One thread starts a load of 32 channels at one tap, from that pixel on. TMA wants each window's
// least position, and offsets from it that are not negative.
TSR_DEVICE void fetch_im2col(Part const& part, cute::TmaDescriptor const& map, int pixel, int entry,
                             float* to, uint64_t* barrier) {
  Windows const& w = part.params.windows;
  Pixel const first(part.phase, pixel);
  Group const group(w, part.phase, entry / kGroup);
  int at[3], offsets[3];
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    int const least = min((part.phase.taps[i].value - 1) * w.dilations[i], 0);
    at[i] = part.phase.origin[i] + first.at[i] * w.steps[i] + least;
    offsets[i] = group.tap[i] * w.dilations[i] - least;
  }
  cute::SM90_TMA_LOAD_IM2COL_5D::copy(&map, barrier, to, group.channel, at[0], at[1], at[2],
                                      first.image, offsets[0], offsets[1], offsets[2]);
}

// A lane copies the record of its own pixel's line.
TSR_DEVICE void copy_record(Part const& part, Place const& pixel, int k, LineRecord* to) {
  ConvolutionParams const& p = part.params;
  Group const group(p.windows, part.phase, k / kGroup);
  Place const line = group.in_source(p.windows, p.copy);
  auto const* const from =
      static_cast<LineRecord*>(p.records) + (pixel.offset + line.offset) / kLine;
  cp_async_if_less<8>(shared_address(to), from, 0, is_inside(p.windows, pixel, line));
}

// With cp.async, each warp of the last warpgroup loads for one box of rows. With TMA alone, only
// the last warp runs.
template <int Way, class Shared>
TSR_DEVICE void load(ConvolutionParams const& params, PhaseMaps const& maps, Shared& shared,
                     int warp) {
  constexpr bool kUsesTma = Way == kMapped || Way == kPresplit;
  bool const makes_filter = Way != kPresplit && params.windows.makes_filter;
  int const box = warp - kMultipliers, lane = threadIdx.x % 32;
  split_fused::ColumnSummariser summarise{Way == kPresplit ? 1 : float(kLift)};
  auto start = [&](Part const& part, Tile corner) {
    if (warp == kLoader) summarise(params, shared, corner);
    char const* const parts = stages_of(params, corner.batch, corner.column / kTile);
    auto const* const map = maps.of + (&part.phase - params.phases);
    BoxGatherer gatherer(part, corner.row + box * kLine);
    Place const in_copy = Pixel(part.phase, corner.row + box * kLine + lane)
                              .in_source(params.windows, part.phase, params.copy);
    return [=, &shared](int slot, int stage, int k) mutable -> unsigned {
      auto* const barrier = reinterpret_cast<uint64_t*>(shared.loaded + slot);
      int const own = kUsesTma ? lane : box, row = corner.row + own * kLine;
      int const pixel = makes_filter ? k : row, entry = makes_filter ? row : k;
      float* const to = shared.stages[slot].a + own * kLine * kLine;
      if (warp == kLoader) {
        if (lane == 0) {
          cute::SM90_BULK_COPY_G2S::copy(parts + int64_t(stage) * kStageBytes, barrier,
                                         shared.stages[slot].b, kStageBytes);
        }
        if (kUsesTma && lane < (makes_filter ? kBoxes : 1)) {
          fetch_im2col(part, *map, pixel, entry, to, barrier);
        }
        __syncwarp();
      }
      if constexpr (Way == kGathered) gatherer.gather(k, to);
      if constexpr (Way == kPointwise) copy_pointwise(part, pixel, entry, to);
      if constexpr (Way == kPresplit) {
        copy_record(part, in_copy, k, shared.records[slot] + box * kLine + lane);
      }
      return warp != kLoader ? 0 : kUsesTma ? sizeof(split_fused::Stage) : kStageBytes;
    };
  };
  load_items<1, Way != kMapped>(params, shared, params.tiles, [](int item) { return item; }, start);
}

template <class Shared>
TSR_DEVICE Shared& begin(bool uses_cp_async) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kFusedSlots) {
    shared.loaded[threadIdx.x].init(uses_cp_async ? kBoxes * (1 + 32) : 1);
    shared.free[threadIdx.x].init(kMultipliers * kArrivingLanes);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  begin_kernel();
  return shared;
}

TSR_DEVICE void multiply(ConvolutionParams const& params, PhaseMaps const& maps) {
  auto& shared = begin<SharedStorage>(params.loading == kGathered || params.loading == kPointwise);
  auto load_windows = [&](int warp) {
    if (params.loading == kGathered) return load<kGathered>(params, maps, shared, warp);
    if (params.loading == kPointwise) return load<kPointwise>(params, maps, shared, warp);
    if (warp == kLoader) load<kMapped>(params, maps, shared, warp);
  };
  auto store = [&](Item const& item, auto& sums, auto factor) {
    scatter<2, 1>(params, item.at, sums, factor);
  };
  split_fused::specialise(params, shared, load_windows, split_fused::splitting_on_chip(params),
                          store);
}

TSR_DEVICE void multiply_presplit(ConvolutionParams const& params, PhaseMaps const& maps) {
  auto& shared = begin<PresplitStorage>(true);
  auto load_windows = [&](int warp) { load<kPresplit>(params, maps, shared, warp); };
  auto with_source = [&](Item const& item, auto sum) { sum(Presplit(params, item)); };
  auto store = [&](Item const& item, auto& sums, auto factor) {
    scatter<2, 8>(params, item.at, sums, factor);
  };
  Presplit::before_all();
  split_fused::specialise(params, shared, load_windows, with_source, store);
  Presplit::after_all();
}

}  // namespace tsr::convolution
