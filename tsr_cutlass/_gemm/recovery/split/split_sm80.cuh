// The split engine on mma.sync.
#pragma once

#include "sm80.cuh"
#include "probe.cuh"

namespace tsr::sm80 {

template <class Emitted, class Tree>
struct Split {
  using Base = Frame<Emitted, Tree>;
  struct SharedStorage {
    typename Base::SharedStorage base;
    TileNeeds tile_needs;
  };
  using Warp = typename Base::Warp;
  using Sums = typename Base::Sums;
  using Fragments = typename Base::Fragments;

  struct WarpTile {
    static TSR_DEVICE TileNeeds& tile_needs() {
      return reinterpret_cast<SharedStorage&>(Base::shared()).tile_needs;
    }
    static TSR_DEVICE int row() { return Base::warp_down() * Warp::Shape::kM; }
    static TSR_DEVICE int column() { return Base::warp_across() * Warp::Shape::kN; }
    static TSR_DEVICE int blocks() { return Warp::Shape::kN / 8; }
  };
  using Check = SplitCheck<Base::kStrips, WarpTile>;

  // A stage holds high, low, high, low. The small products go first, as on Hopper.
  static TSR_DEVICE void multiply(Base& gemm, Sums& total, Check& check) {
    constexpr int kCheckedStages = 16;
    Sums partial;
    partial.clear();
    unsigned const corrects = check.corrects();
    int done = 0;
    // As `promote`, but for the factor.
    auto promote_all = [&](bool correcting) {
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Sums::kElements; ++i) {
        float const factor =
            drift_factor(correcting ? corrects : 0, Check::PendingEntries::row_of(i));
        float const sum = fmaf(partial[i], factor, total[i]);
        partial[i] = fmaf(partial[i], factor, total[i] - sum), total[i] = sum;
      }
    };
#pragma unroll 2  // so that `total` alternates between two sets of registers, with no moves
    while (gemm.to_fetch > 1 - Base::kStages) {
      Fragments high[2], low;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2; ++i) {
        gemm.read(high[i], 2 * i), gemm.read(low, 2 * i + 1);
        Warp()(partial, high[i].a, low.b, partial), gemm.fetch(2 * i);
        Warp()(partial, low.a, high[i].b, partial), gemm.fetch(2 * i + 1);
        if (kPromotion == kMmaDepth && i == 0)
          Warp()(partial, high[0].a, high[0].b, partial), promote_all(false);
      }
      gemm.next_stage();
      if (kPromotion > kMmaDepth) Warp()(partial, high[0].a, high[0].b, partial);
      Warp()(partial, high[1].a, high[1].b, partial);
      promote_all(kPromotion == kMmaDepth || done % 2 == 0);
      if (done++ % kCheckedStages == 0) check.mark_safe([&](int i) { return fabsf(total[i]); });
    }
    // Carrying the rest in `partial` makes these longer runs lose a little more than Hopper's own.
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Sums::kElements && kPromotion > kMmaDepth; ++i) {
      if (corrects >> Check::PendingEntries::row_of(i) & 1)
        total[i] += fmaf(total[i], 0x1p-28f, partial[i]);
    }
  }

  static TSR_DEVICE void run(SplitParams const& params) {
    pdl_wait();
    pdl_launch_dependents();
    TileNeeds& tile_needs = WarpTile::tile_needs();
    // The whole block waits for a probe, so it probes only after it has rejected a tile.
    bool follows_rejected = false;
    for (int work_id = blockIdx.x; work_id < count_tiles(params) * params.split_k.slices;
         work_id += gridDim.x) {
      // Recomputed at each use, so that they hold no registers in the mainloop.
      auto slice = [&] { return opaque(work_id) / count_tiles(params); };
      auto listed = [&] { return opaque(work_id) % count_tiles(params); };
      auto corner = [&] {
        Tile const at = listed_tile(params, listed());
        return Tile{at.batch, at.row * kTile, at.column * kTile};
      };
      if (threadIdx.x < 32) {
        Tile const tile = listed_tile(params, listed());
        tile_needs.write(params, tile);
        if (follows_rejected) probe::run(params, tile, tile_needs);
      }
      __syncthreads();
      Check check;
      check.begin();
      Sums sums;
      int const depth = tile_needs.needs_fallback ? 1 : depth_of(params.split_k, slice(), params.k);
      Base::multiply(params, corner(), 2 * slice() * params.split_k.depth,
                     blocks_of(depth, Base::kDepth / 2), sums,
                     [&](Base& gemm) { multiply(gemm, sums, check); });
      bool const is_result = conclude<Base::kThreads>(params, corner(), listed(), slice(), 0,
                                                      Sums::kElements / 4, sums, check);
      if (is_result)
        Base::template finish<false>(params, corner(), sums, [](int) { return float2{}; });
      follows_rejected = __syncthreads_or(!is_result);
    }
  }
};

}  // namespace tsr::sm80
