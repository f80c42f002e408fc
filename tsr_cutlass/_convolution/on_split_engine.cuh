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

// TMA's coordinates for 32 channels at one tap, from one pixel on. It wants each window's least
// position, and offsets from that which are not negative.
struct Im2col {
  int image, at[3], channel, offsets[3];

  static TSR_DEVICE int least(Part const& part, int axis) {
    return min((part.phase.taps[axis].value - 1) * part.params.windows.dilations[axis], 0);
  }

  TSR_DEVICE void take_pixel(Part const& part, int number) {
    Pixel const pixel(part.phase, number);
    image = pixel.image;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      at[i] = part.phase.origin[i] + pixel.at[i] * part.params.windows.steps[i] + least(part, i);
    }
  }

  TSR_DEVICE void take_group(Part const& part, Group const& group) {
    channel = group.channel;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      offsets[i] = group.tap[i] * part.params.windows.dilations[i] - least(part, i);
    }
  }

  TSR_DEVICE void fetch(cute::TmaDescriptor const& map, float* to, uint64_t* barrier) const {
    cute::SM90_TMA_LOAD_IM2COL_5D::copy(&map, barrier, to, channel, at[0], at[1], at[2], image,
                                        offsets[0], offsets[1], offsets[2]);
  }
};

// Loads an item's presplit windows, and each line's record. Finding a stage's tap takes longer than
// multiplying a narrow one, so each lane does that for one stage in 32.
struct PresplitLoader {
  Im2col coordinates;
  Place pixel, line;

  TSR_DEVICE PresplitLoader(Part const& part, int first_row, int own_row) {
    coordinates.take_pixel(part, first_row);
    pixel = Pixel(part.phase, own_row).in_source(part.params.windows, part.phase, part.params.copy);
  }

  TSR_DEVICE void load(Part const& part, cute::TmaDescriptor const* map, int stage, int k,
                       float* to, LineRecord* record, uint64_t* barrier) {
    ConvolutionParams const& p = part.params;
    int const lane = threadIdx.x % 32;
    if (stage % 32 == 0) {
      Group const group(p.windows, part.phase, (k + lane * kLine) / kGroup);
      coordinates.take_group(part, group), line = group.in_source(p.windows, p.copy);
    }
    if (map && lane == stage % 32) coordinates.fetch(*map, to, barrier);
    Place const own = line.in_lane(stage % 32);
    auto const* const from =
        static_cast<LineRecord*>(p.records) + (pixel.offset + own.offset) / kLine;
    cp_async_if_less<8>(shared_address(record), from, 0, is_inside(p.windows, pixel, own));
  }
};

// With cp.async, each warp of the last warpgroup loads for one box of rows. With TMA alone, only
// the last warp runs.
template <int Way, class Shared>
TSR_DEVICE void load(ConvolutionParams const& params, PhaseMaps const& maps, Shared& shared,
                     int warp) {
  bool const makes_filter = params.windows.makes_filter;
  int const box = warp - kMultipliers, lane = threadIdx.x % 32;
  split_fused::ColumnSummariser summarise{Way == kPresplit ? 1 : float(kLift)};
  auto start = [&](Part const& part, Tile corner) {
    if (warp == kLoader) summarise(params, shared, corner);
    char const* const parts = stages_of(params, corner.batch, corner.column / kTile);
    auto const* const map = maps.of + (&part.phase - params.phases);
    BoxGatherer gatherer(part, corner.row + box * kLine);
    PresplitLoader presplit(part, corner.row, corner.row + box * kLine + lane);
    return [=, &shared](int slot, int stage, int k) mutable -> unsigned {
      auto* const barrier = reinterpret_cast<uint64_t*>(shared.loaded + slot);
      if (warp == kLoader && lane == 0) {
        cute::SM90_BULK_COPY_G2S::copy(parts + int64_t(stage) * kStageBytes, barrier,
                                       shared.stages[slot].b, kStageBytes);
      }
      int const own = Way == kMapped ? lane : box, row = corner.row + own * kLine;
      int const pixel = makes_filter ? k : row, entry = makes_filter ? row : k;
      float* const to = shared.stages[slot].a + own * kLine * kLine;
      if constexpr (Way == kGathered) gatherer.gather(k, to);
      if constexpr (Way == kPointwise) copy_pointwise(part, pixel, entry, to);
      if constexpr (Way == kPresplit) {
        presplit.load(part, box ? nullptr : map, stage, k, to,
                      shared.records[slot] + box * kLine + lane, barrier);
      }
      if (Way == kMapped && lane < (makes_filter ? kBoxes : 1)) {
        Im2col coordinates;
        coordinates.take_pixel(part, pixel);
        coordinates.take_group(part, Group(params.windows, part.phase, entry / kGroup));
        coordinates.fetch(*map, to, barrier);
      }
      __syncwarp();
      return warp != kLoader ? 0 : Way >= kMapped ? sizeof(split_fused::Stage) : kStageBytes;
    };
  };
  // The phases of a tile run together, since they read the same lines and write the same sectors.
  // Each block takes them in turn, since they differ in length.
  auto tile_of = [&](int item) {
    int const phases = params.slices > 1 ? 1 : params.batch.size, tile = item / phases;
    return (item + tile * phases / gridDim.x) % phases * params.tiles_down * params.tiles_across +
           tile;
  };
  load_items<1, Way != kMapped>(params, shared, params.tiles, tile_of, start);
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
