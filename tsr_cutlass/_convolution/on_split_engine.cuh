// A product on the split engine with fused conversion, which splits the windows in registers. The
// other operand, B, is cast first.
#pragma once

#include "gather.cuh"
#include "parts.cuh"
#include "scatter.cuh"
#include "split_fused_sm90.cuh"

namespace tsr::convolution {

constexpr int kStageBytes = sizeof(split_fused::Stage::b);

// B's parts lie as the stages take them: [part][tile of columns][stage][column], in swizzled lines.
TSR_DEVICE char* stages_of(ConvolutionParams const& params, int part, int tile) {
  int64_t const before = int64_t(part) * params.tiles_across + tile;
  return static_cast<char*>(params.cast.data) +
         before * (params.slice_depth / kPipelineDepth) * kStageBytes;
}

// Eight values along K of one column of B. The arrays are dense, so a run whose ends are evenly
// spaced is so throughout.
TSR_DEVICE void read_run(Dense const& b, float const* column, int k, float (&x)[8]) {
  int const step = b.is_filter ? b.w.filter.second : b.w.image.spatial[0];
  int const first = b.offset_of(k), last = b.offset_of(k + 7);
  if (column && last >= 0 && last - first == 7 * step) {
    float const* const from = column + first;
    if (step == 1 && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
      auto const run = *reinterpret_cast<Packed<float, 8> const*>(from);
      memcpy(x, &run, sizeof x);
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = from[i * step];
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    int const offset = b.offset_of(k + i);
    x[i] = column && offset >= 0 ? column[offset] : 0;
  }
}

// A block casts eight columns of one part, with a scale for each. A warp takes a stage at a time.
TSR_DEVICE void cast(ConvolutionParams const& params) {
  using splitting::Found;
  constexpr int kWarps = kCastThreads / 32;
  __shared__ float tops[kWarps][8];
  __shared__ Found found[kWarps][8];
  int const warp = threadIdx.x / 32, own = threadIdx.x % 32 / 4, run = threadIdx.x % 4;
  int const blocks = params.tiles_across * (kTile / 8), number = blockIdx.x / blocks;
  int const column = blockIdx.x % blocks * 8 + own;
  Part const part(params, number);
  Dense const b = part.b();
  float const* const from = column < params.n ? b.data() + column * b.across() : nullptr;
  int const stages = column % kTile < kFusedWidth ? blocks_of(part.depth, kPipelineDepth) : 0;
  auto for_runs = [&](auto act) {
    for (int stage = warp; stage < stages; stage += kWarps) {
      float x[8];
      read_run(b, from, part.first_k + stage * kPipelineDepth + 8 * run, x);
      act(stage, x);
    }
  };
  begin_kernel();
  clear_flags(params.flags);

  float top = 0;
  for_runs([&](int, float const(&x)[8]) { top = splitting::top_of(x, top); });
  top = maximum(top, shuffle_xor(top, 1)), top = maximum(top, shuffle_xor(top, 2));
  if (run == 0) tops[warp][own] = top;
  __syncthreads();
  for (auto const& other : tops) top = maximum(top, other[own]);
  float const root = root_for(top, kScaledExponent);

  PartsParams lifted;
  lifted.lift = kLift, lifted.tiny = lifted.tinier = kSplitTiny / kLift;
  Found all = {};
  char* const to = stages_of(params, number, column / kTile);
  for_runs([&](int stage, float const(&x)[8]) {
    uint4 parts[3];  // high and low lie kMmaDepth apart
    splitting::split_run(lifted, x, inverse_root(root), all, reinterpret_cast<__half*>(parts));
#pragma unroll
    for (int low = 0; low < 2; ++low) {
      unsigned const place = swizzle_128b(column % kTile, run / 2 * 16 + low * 8 + run % 2 * 4);
      *reinterpret_cast<uint4*>(to + int64_t(stage) * kStageBytes + place) = parts[2 * low];
    }
  });
  for (int lanes = 1; lanes < 4; lanes *= 2) {
    all.merge([&](auto field) { return shuffle_xor(all.*field, lanes); });
  }
  if (run == 0) found[warp][own] = all;
  __syncthreads();
  if (warp || run) return;
  for (int other = 1; other < kWarps; ++other) {
    all.merge([&](auto field) { return found[other][own].*field; });
  }
  all.top = __float_as_uint(top);
  int64_t const slot = int64_t(number) * params.tiles_across * kTile + column;
  params.cast.roots[slot] = root;
  params.profiles[slot] = splitting::profile_of(all, ~0u, root, part.depth);
}

// All four warps of the last warpgroup load, a box each.
TSR_DEVICE void multiply(ConvolutionParams const& params) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<split_fused::SharedStorage*>(memory);
  if (threadIdx.x < kFusedSlots) {
    shared.loaded[threadIdx.x].init(kBoxes * (1 + 32));
    shared.free[threadIdx.x].init(kMultipliers * kArrivingLanes);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  begin_kernel();

  auto load = [&](int warp) {
    int const box = warp - kMultipliers;
    split_fused::ColumnSummariser summarise;
    auto start = [&](Part const& part, Tile corner) {
      if (warp == kLoader) summarise(params, shared, corner);
      char const* const parts = stages_of(params, corner.batch, corner.column / kTile);
      BoxGatherer gatherer(part, corner.row + box * kLine);
      return [&shared, gatherer, parts, box](int slot, int stage, int k) mutable -> unsigned {
        if (threadIdx.x == 32 * kMultipliers) {
          cute::SM90_BULK_COPY_G2S::copy(parts + int64_t(stage) * kStageBytes,
                                         reinterpret_cast<uint64_t*>(shared.loaded + slot),
                                         shared.stages[slot].b, kStageBytes);
        }
        gatherer.gather(k, shared.stages[slot].a + box * kLine * kLine);
        return box ? 0 : kStageBytes;
      };
    };
    load_items<1>(params, shared, params.tiles, [](int item) { return item; }, start);
  };
  split_fused::specialise(params, shared, load, [&](Item const& item, auto& sums, auto factor) {
    scatter<2>(params, item.at, sums, factor);
  });
}

}  // namespace tsr::convolution
