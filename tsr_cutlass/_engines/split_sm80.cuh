// The split engine on mma.sync.
#pragma once

#include "sm80.cuh"
#include "split.cuh"

namespace tsr::sm80 {

template <class Emitted, class Tree>
struct Split {
  using Base = Frame<Emitted, Tree>;
  using SharedStorage = typename Base::SharedStorage;
  using Warp = typename Base::Warp;
  using Sums = typename Base::Sums;
  using Fragments = typename Base::Fragments;

  // A stage holds high, low, high, low. The small products go first, as on Hopper.
  static TSR_DEVICE void multiply(Base& gemm, Sums& total) {
    Sums part;
    part.clear();
    auto promote_all = [&] {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Sums::kElements; ++i) promote(total[i], part[i]);
    };
#pragma unroll 2  // so that `total` alternates between two sets of registers, with no moves
    while (gemm.to_fetch > 1 - Base::kStages) {
      Fragments high[2], low;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2; ++i) {
        gemm.read(high[i], 2 * i), gemm.read(low, 2 * i + 1);
        Warp()(part, high[i].a, low.b, part), gemm.fetch(2 * i);
        Warp()(part, low.a, high[i].b, part), gemm.fetch(2 * i + 1);
        if (kPromotion == kMmaDepth && i == 0)
          Warp()(part, high[0].a, high[0].b, part), promote_all();
      }
      gemm.next_stage();
      if (kPromotion > kMmaDepth) Warp()(part, high[0].a, high[0].b, part);
      Warp()(part, high[1].a, high[1].b, part), promote_all();
    }
  }

  static TSR_DEVICE void run(SplitJob const& job) {
    await_previous_kernel();
    admit_next_kernel();
    for (int turn = blockIdx.x; turn < *job.list.length * job.slices.slices; turn += gridDim.x) {
      // Afresh each time, so that they take no registers in the mainloop.
      auto slice = [&] { return afresh(turn) / *job.list.length; };
      auto listed = [&] { return afresh(turn) % *job.list.length; };
      auto corner = [&] {
        Tile const at = tile_at(job, job.list.indices[listed()]);
        return Tile{at.batch, at.row * kTile, at.column * kTile};
      };
      Sums sums;
      Base::multiply(job, corner(), 2 * slice() * job.slices.depth,
                     blocks_of(depth_of(job.slices, slice(), job.k), Base::kDepth / 2), sums,
                     [&](Base& gemm) { multiply(gemm, sums); });
      if (job.slices.slices == 1 || add_slices<Base::kThreads, Sums::kElements>(
                                        job, listed(), slice(), 0, Sums::kElements / 4, sums))
        Base::template finish<false>(job, corner(), sums, [](int) { return float2{}; });
      __syncthreads();
    }
  }
};

}  // namespace tsr::sm80
