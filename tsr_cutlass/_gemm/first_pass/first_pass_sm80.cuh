// The first pass on mma.sync.
#pragma once

#include "first_pass.cuh"
#include "sm80.cuh"

namespace tsr::sm80 {

template <class Emitted, class Tree>
struct FirstPass {
  using Base = Frame<Emitted, Tree>;
  using SharedStorage = typename Base::SharedStorage;
  using Warp = typename Base::Warp;
  using Sums = typename Base::Sums;
  using Fragments = typename Base::Fragments;
  static constexpr int kWidth = Base::kWidth, kDepth = Base::kDepth;
  static constexpr int kStrips = Base::kStrips, kThreads = Base::kThreads;

  struct SquarePlace {
    static constexpr TSR_DEVICE int of(int i) { return i / 4 % kStrips * 2 + i % 4 / 2; }
  };

  static TSR_DEVICE void multiply(FirstPassParams const& params, Base& gemm, Sums& sums,
                                  float (&squares)[2 * kStrips], int stages) {
    static_assert(2 * Warp::Shape::kM == kTile, "a warp's rows are half of a tile's");
    Fragments fragments[2];
    gemm.read(fragments[0], 0);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int left = first_segment(params, Base::warp_down()) / kDepth; stages > 0;
         left = params.segment / kDepth) {
      left = min(stages, left), stages -= left;
      gemm.multiply_stages(fragments, sums, left);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Sums::kElements; ++i)
        squares[SquarePlace::of(i)] = fmaf(sums[i], sums[i], squares[SquarePlace::of(i)]);
    }
  }

  // The squares wait in shared memory, behind the warps' staging. The epilogue needs their
  // registers.
  static TSR_DEVICE void finish(FirstPassParams const& params, Tile corner, Sums const& sums,
                                float const (&squares)[2 * kStrips]) {
    using Parked = float2[kStrips][kThreads];
    static_assert(sizeof(SharedStorage::warps) + sizeof(Parked) <= sizeof(SharedStorage));
    auto parked = [](int strip) -> float2& {
      return (*reinterpret_cast<Parked*>(&Base::shared().warps + 1))[strip][own_thread()];
    };
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < kStrips; ++i) parked(i) = {squares[2 * i], squares[2 * i + 1]};
    Base::template finish<true>(params, corner, sums, parked);
  }

  // The grid's last blocks sum the cast's statistics for scoring, on the SMs that the last wave
  // leaves idle. A separate kernel could not overlap like that, since it would have to wait for
  // this one.
  static TSR_DEVICE void sum_statistics(FirstPassParams const& params) {
    constexpr int kWarps = kThreads / 32;
    static_assert(kWarps * sizeof(summing::Scratch) <= sizeof(SharedStorage));
    int const warp = cutlass::canonical_warp_idx_sync();
    int const number = (blockIdx.x - params.multiplying) * kWarps + warp;
    int const warps = (gridDim.x - params.multiplying) * kWarps;
    auto& scratch = reinterpret_cast<summing::Scratch*>(&Base::shared())[warp];
    summing::summarise_panels(params.summing, number, warps);
    summing::compare_keys(params.summing, number, warps, scratch);
    summing::sum_over_k(params.summing, number, warps, scratch);
  }

  static TSR_DEVICE void run(FirstPassParams const& params) {
    pdl_wait();
    pdl_launch_dependents();
    if (skips_first_pass(params.skip_pass)) return;
    if (blockIdx.x >= params.multiplying) return sum_statistics(params);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int work_id = blockIdx.x; work_id < params.cluster_tiles * params.split_k.slices;
         work_id += params.multiplying) {
      // Recomputed at each use, so that they hold no registers in the mainloop.
      auto own = [&] { return slice_of_tile(params, opaque(work_id)); };
      auto corner = [&] { return cluster_tile_at<kTile>(params, own().cluster_tile, kWidth); };
      if (corner().row >= params.m) continue;
      Sums sums;
      float squares[2 * kStrips];
      Pieces<kThreads, Sums::kElements, 2 * kStrips, Sums, SquarePlace> const pieces{params, sums,
                                                                                     squares};
      bool const complete = pieces.template sum<1>(own, 0, [&](int begin, int depth) {
        int const stages = blocks_of(depth, kDepth);
        Base::multiply(params, corner(), begin, stages, sums,
                       [&](Base& gemm) { multiply(params, gemm, sums, squares, stages); });
      });
      if (complete) finish(params, corner(), sums, squares);
      __syncthreads();
    }
  }
};

}  // namespace tsr::sm80
