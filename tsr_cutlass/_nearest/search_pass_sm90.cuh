// The search's first pass on Hopper: a policy for the GEMM's sm90.cuh.
#pragma once

#include "least_scores.cuh"
#include "sm90.cuh"

namespace tsr::sm90 {

// The points' biases stand in for B's scales, so the mainloop fetches them.
struct SearchPass {
  using Params = SearchPassParams;
  static constexpr bool kCheckpoints = false;
  struct Spare {};
  struct SharedWork : WorkTile, Witness {};

  static TSR_DEVICE int work_count(Params const& params) {
    return blocks_of(params.m, kClusterRows) * (params.n / kSearchTile);
  }
  static TSR_DEVICE bool begin(Params const&) { return begin_kernel(), true; }
  static TSR_DEVICE int least_width(Params const&) { return kSearchTile; }
  static TSR_DEVICE void before_loading(Params const&, int, int) {}
  template <class Scratch>
  static TSR_DEVICE void run_spare_warp(Params const&, int, Scratch&) {}

  template <class Cluster>
  static TSR_DEVICE void prepare(Params const& params, int work_id, SharedWork& work) {
    Tile const at =
        rasterize(work_id, blocks_of(params.m, kClusterRows), params.n / kSearchTile, kBand);
    Tile const corner = {0, int(at.row * kClusterRows + blockIdx.x % 2 * kTile),
                         at.column * kSearchTile};
    WorkTile const own = {corner, kSearchTile, 0, blocks_of(params.k, kDepth), 0, work_id};
    if (own_lane() == 0) static_cast<WorkTile&>(work) = own;
    work.written();
  }

  // The warpgroups take turns over their last stages, so one multiplies while the other reduces.
  template <class Cluster, class Feed, class Accumulator>
  static TSR_DEVICE void multiply(Params const& params, CurrentWork& current, Feed& feed,
                                  Accumulator& sums) {
    constexpr int kTurnBarriers = 14, kStagesInTurn = 2;  // named barriers 14 and 15
    int const half = own_half(), stages = blocks_of(params.k, kDepth), clusters = gridDim.x / 2;
    int const number = warp_uniform(current.work->number), turn = max(stages - kStagesInTurn, 0);
    auto take_turn = [&](int i) {
      if (i == turn && (half || number >= clusters)) barrier_sync<kConsumers>(kTurnBarriers + half);
    };
    auto give_turn = [&](int i) {
      if (i + 1 == stages && (!half || number + clusters < work_count(params))) {
        barrier_arrive<kConsumers>(kTurnBarriers + 1 - half);
      }
    };
    feed.template multiply_stages<kSearchTile>(sums, stages, false, take_turn, give_turn);

    current.complete = false;  // nothing is left for the epilogue
    Tile const corner = own_corner(current);
    if (corner.row >= params.m) return;
    cp_async_wait<0>();
    __syncwarp();
    auto const* biases = reinterpret_cast<float2 const*>(current.column_roots) + own_lane() % 4;
    CUTLASS_PRAGMA_UNROLL
    for (int block = 0; block < kSearchTile / 8; ++block) {
      float2 const bias = biases[4 * block];
      CUTLASS_PRAGMA_UNROLL
      for (int i = 4 * block; i < 4 * block + 4; ++i) sums(i) = (i % 2 ? bias.y : bias.x) - sums(i);
    }
    CUTLASS_PRAGMA_UNROLL
    for (int r = 0; r < 2; ++r) {
      nearest::visit_row<kSearchTile / 32>(params.search, corner.row + own_lane() / 4 + 8 * r,
                                           corner.column / kSearchTile,
                                           [&](int i) { return sums(i / 2 * 4 + 2 * r + i % 2); });
    }
  }
};

}  // namespace tsr::sm90
