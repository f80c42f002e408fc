// The BF16 engine on mma.sync.
#pragma once

#include "bf16.cuh"
#include "in_place_sm80.cuh"

namespace tsr::bf16 {

using namespace in_place;

struct Kernel {
  using SharedStorage = Feed<kParts>::SharedStorage;
  using Sums = float[kSums];

  static TSR_DEVICE void add_step(Sums& inner, Fragments const& a, Part const (&parts)[kParts],
                                  int step, int columns) {
#pragma unroll
    for (int column = 0; column < kTile; column += 16) {
      if ((column == kTile / 4 || column == kTile / 2) && column >= columns) return;
      // For sm_100, ptxas would otherwise load so far ahead that it spills.
      if constexpr (__CUDA_ARCH_LIST__ == 1000) __syncwarp();
      Fragments b;
#pragma unroll
      for (int part = 0; part < kParts; ++part) load_columns(parts[part], step, column, b[part]);
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        float sums[4] = {};
        float second[4] = {};
        auto multiply = [&](int of_a, int of_b) {
          if constexpr (kRunDepth == kMmaDepth) return mma_bf16(sums, a[of_a], b[of_b] + 2 * block);
          // Each half has all of its own products, so that its sum is exact where FP32's is.
          mma_bf16_k8(sums, a[of_a], b[of_b][2 * block]);
          mma_bf16_k8(second, a[of_a] + 2, b[of_b][2 * block + 1]);
        };
        for_small_products(multiply), multiply(kHigh, kHigh);
        if constexpr (kRunDepth < kMmaDepth) {
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[i] += second[i];
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) inner[column / 2 + 4 * block + i] += sums[i];
      }
    }
  }

  // The corner of that work item. It is recomputed at each use, which frees its registers.
  static TSR_DEVICE Tile corner(FeedParams const& params, int work_id, int blocks) {
    Tile const at = block_at(params, work_id % blocks, kTile, params.width);
    return {at.batch, at.row * kTile, at.column * params.width};
  }

  static TSR_DEVICE void write(FeedParams const& params, Tile at, Slice slice, Sums const& totals,
                               Scaling scaling) {
    int const t = opaque(threadIdx.x);
    write_block(params, at, slice, [&](auto const& writer) {
#pragma unroll
      for (int i = 0; i < kSums; i += 2) {
        if (2 * i >= params.width) return;
        // In FP64, so that a subnormal result rounds once.
        double const pair[] = {double(totals[i]) * scaling.undo(),
                               double(totals[i + 1]) * scaling.undo()};
        writer.write(row_of_sum(i, t), column_of_sum(i, t), pair);
      }
    });
  }

  static TSR_DEVICE void multiply(FeedParams const& params, SharedStorage& shared, int work_id,
                                  Scaling scaling) {
    Tile at = corner(params, work_id, count_blocks(params, kTile, params.width));
    Slice slice(params, work_id / count_blocks(params, kTile, params.width));
    if (is_mirrored(params, at.row / kTile, at.column / kTile)) return;
    Feed<kParts> feed{shared,
                      {params, params.a, at.batch, at.row, params.m, slice.begin},
                      {params, params.b, at.batch, at.column,
                       min(params.n, at.column + params.width), slice.begin},
                      slice.end - slice.begin};
    Sums totals = {}, inner = {};
    bool has_huge = false;
    feed.fetch(0);
#pragma unroll 1
    for (int k = kDepth; k - kDepth < feed.end; k += kDepth) {
      Stage const& of_a = feed.advance(
          k,
          [&](float (&values)[8], Fragments& b) { has_huge |= split(values, b, scaling) & kHuge; },
          params.width);
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step) {
        Fragments a;
        float values[8];
        read_fragment(params.a, of_a, step, values);
        has_huge |= split(values, a, scaling) & kHuge;
        add_step(inner, a, shared.parts, step, params.width);
      }
      if (k % kInnerDepth == 0) compensate(totals, inner, true);
    }
    feed.stop();
    work_id = opaque(work_id);
    at = corner(params, work_id, count_blocks(params, kTile, params.width));
    slice = Slice(params, work_id / count_blocks(params, kTile, params.width));
    if (complete(totals, inner, params.k, __syncthreads_or(has_huge))) {
      at.row += opaque(threadIdx.x) / 32 * 16;
      multiply_carefully(params, at, params.width, slice);
    } else {
      write(params, at, slice, totals, scaling);
    }
  }

  static TSR_DEVICE void run(FeedParams const& params) {
    extern __shared__ __align__(128) char memory[];
    begin_kernel();
    if (length_of(params, params.list) == 0) return;
    Scaling const scaling = Scaling::of(params);
    for (int work_id = blockIdx.x;
         work_id < count_blocks(params, kTile, params.width) * params.slices;
         work_id = opaque(work_id + gridDim.x))
      multiply(params, *reinterpret_cast<SharedStorage*>(memory), work_id, scaling);
  }
};

}  // namespace tsr::bf16
