// The split engine on Hopper: D = A_high*B_high + A_high*B_low + A_low*B_high.
//
// One warp loads by TMA, a spare warp works out each tile's thresholds for the underflow check, and
// two warpgroups multiply 64 rows each.
#pragma once

#include "probe.cuh"
#include "sm90.cuh"

namespace tsr::sm90 {

// The policy for sm90.cuh. It walks its list of tiles once for each slice of K.
struct Split {
  using Params = SplitParams;
  static constexpr bool kCheckpoints = false;
  static constexpr int kNeedsBarrier = 13;  // a named barrier that CUTLASS does not use
  struct Spare {};                          // the spare warps need no shared memory of their own
  struct SharedWork : WorkTile, Witness {
    TileNeeds tile_needs;
  };
  struct WarpTile {
    WorkTile const* const& work;

    TSR_DEVICE TileNeeds const& tile_needs() const {
      return static_cast<SharedWork const*>(work)->tile_needs;
    }
    TSR_DEVICE int row() const { return own_thread() % kConsumers / 32 * kStripRows; }
    TSR_DEVICE int column() const { return unsigned(work->corner.column) % kTile; }
    TSR_DEVICE int blocks() const { return unsigned(work->width) / 8; }
  };
  using Check = SplitCheck<1, WarpTile>;
  static_assert(2 * kPromotion == kDepth, "a stage holds the high and low parts of 32 of K");

  // If the last wave would fill at most a half or a quarter of the grid, each of its tiles is cut
  // into 2 or 4 sets of columns, for a block each. That changes the order of no sum. All split-K
  // slices of a tile must have the same width.
  struct Waves {
    int tiles;
    int full_waves, last_wave;  // the (tile, slice) pairs in each
    int shift;                  // the last wave's tiles are cut into 2^shift

    TSR_DEVICE explicit Waves(Params const& params) : tiles(warp_uniform(count_tiles(params))) {
      static_assert(kMostCuts == 4);
      int const items = tiles * params.split_k.slices;
      last_wave = unsigned(items) % gridDim.x, full_waves = items - last_wave;
      shift = full_waves && params.split_k.slices > 1
                  ? 0
                  : (4 * last_wave <= gridDim.x) + (2 * last_wave <= gridDim.x);
    }
  };

  static TSR_DEVICE int work_count(Params const& params) {
    Waves const waves(params);
    return waves.full_waves + (waves.last_wave << waves.shift);
  }

  static TSR_DEVICE bool begin(Params const&) {
    pdl_wait();
    return true;
  }

  static TSR_DEVICE int least_width(Params const&) { return kTile / kMostCuts; }

  // The work tile's `number` is the tile's place in the list.
  static TSR_DEVICE WorkTile work_tile(Params const& params, int work_id) {
    Waves const waves(params);
    int listed = work_id, slice = 0, cut = 0, width = kTile;
    if (int const past = work_id - waves.full_waves; past >= 0) {
      listed = waves.full_waves + (past >> waves.shift);
      cut = past & (1 << waves.shift) - 1, width >>= waves.shift;
    }
    if (params.split_k.slices > 1) slice = listed / waves.tiles, listed %= waves.tiles;
    Tile const at = listed_tile(params, listed);
    return {{at.batch, at.row * kTile, at.column * kTile + cut * width},
            width,
            slice * (params.split_k.depth / kPromotion),
            blocks_of(depth_of(params.split_k, slice, params.k), kPromotion),
            slice,
            listed};
  }

  // The loading warp only waits for the spare warp, which writes the work tile and its needs.
  template <class Cluster>
  static TSR_DEVICE void prepare(Params const&, int, SharedWork&) {
    barrier_sync<2 * 32>(kNeedsBarrier);
  }

  // The thresholds take longer to compute than the pipeline takes to drain, so this warp works one
  // tile ahead. A tile that goes to the fallback engine still runs one dummy stage, since that is
  // how the multiplying warps learn of a work tile.
  template <class Scratch>
  static TSR_DEVICE void run_spare_warp(Params const& params, int warp, Scratch& scratch) {
    if (warp) return;
    int const all = work_count(params);
    for (int work_id = blockIdx.x, taken = 0; work_id < all; work_id += gridDim.x, ++taken) {
      SharedWork& entry = scratch.works[taken % kWorkTiles];
      WorkTile const own = work_tile(params, work_id);
      Tile const at = own.corner;
      if (own_lane() == 0) static_cast<WorkTile&>(entry) = own;
      pdl_wait();
      Tile const tile = {at.batch, at.row / kTile, at.column / kTile};
      entry.tile_needs.write(params, tile);
      // The whole block would have to wait for a probe of its first tile.
      if (taken) probe::run(params, tile, entry.tile_needs);
      if (own_lane() == 0 && entry.tile_needs.needs_fallback) entry.stages = 1;
      entry.written();
      __syncwarp();
      barrier_sync<2 * 32>(kNeedsBarrier);
    }
  }

  // The blocks of a wave reuse each other's A and B in L2 only while they are at about the same k.
  // So each waits for the others to begin. The wait is bounded, since they may not all be running.
  static TSR_DEVICE void before_loading(Params const& params, int work_id, int stages) {
    constexpr int kLeastStages = 256, kCyclesPerStage = 64;  // a stage takes about 800 cycles
    if (params.k < kLeastStages * kPromotion || params.split_k.slices > 1) return;
    int const wave_end = min(work_id - blockIdx.x + gridDim.x, count_tiles(params));
    int64_t const deadline = clock64() + int64_t(stages) * kCyclesPerStage;
    atomicAdd(params.begun, 1);
    while (__ldcv(params.begun) < wave_end && clock64() < deadline) __nanosleep(100);
  }

  // A stage is [high 0, low 0, high 1, low 1], each 16 of K. So the pairs (k, k ^ 1) are the four
  // small products, and (0, 0) and (2, 2) the large ones. The small go first, since each addition
  // to a large sum truncates. A stage's sum is added to `inner` in FP32, and every 16 stages
  // `inner` is added to `total` with Kahan's compensation: one long chain of equal terms would
  // round the same way each time.
  //
  // The two warpgroups ping-pong, so that one multiplies while the other adds. Without the barriers
  // they can fall into step, which costs a fifth of the speed.
  template <int Width, class Feed, class Accumulator>
  static TSR_DEVICE void multiply_slice(Feed& feed, Accumulator& total, int stages, Check& check) {
    constexpr int kInnerStages = 16, kTurnBarriers = 14;  // named barriers 14 and 15
    int const warpgroup = own_half();
    auto pass_turn = [&] { barrier_arrive<kConsumers>(kTurnBarriers + 1 - warpgroup); };
    if (warpgroup) pass_turn();
    Tensor stage_sum = make_tensor<float>(Int<Width / 2>{}), inner = make_tensor_like(stage_sum);
    clear(inner);
    CUTLASS_PRAGMA_NO_UNROLL
    for (; stages > 0; stages -= kInnerStages) {
      unsigned corrects = check.corrects();
      CUTLASS_PRAGMA_NO_UNROLL
      for (int left = min(stages, kInnerStages); left > 0; --left, ++feed.read) {
        feed.pipeline.consumer_wait(feed.read);
        barrier_sync<kConsumers>(kTurnBarriers + warpgroup);
        warpgroup_fence_operand(stage_sum);
        warpgroup_arrive();
        CUTLASS_PRAGMA_UNROLL
        for (int k = 0; k < 4; ++k) feed.template multiply<Width>(stage_sum, k, k ^ 1, k > 0);
        feed.template multiply<Width>(stage_sum, 0, 0, true);
        feed.template multiply<Width>(stage_sum, 2, 2, true);
        warpgroup_commit_batch();
        if (!(warpgroup && left == 1 && stages <= kInnerStages))
          pass_turn();  // none after the last
        warpgroup_wait<0>();
        warpgroup_fence_operand(stage_sum);
        feed.pipeline.consumer_release(feed.read);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < size(stage_sum); ++i)
          inner(i) = fmaf(stage_sum(i), drift_factor(corrects, i / 2 % 2), inner(i));
        corrects = __funnelshift_l(corrects, corrects, 16);  // so it applies to every other stage
      }
      if (__builtin_expect(check.pending.remain(), false)) {
        // Both sums are at most |A|*|B| in size.
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < size(stage_sum); ++i)
          stage_sum(i) = fmaxf(fabsf(inner(i)), fabsf(stage_sum(i)));
        warpgroup_fence_operand(stage_sum);  // in place, since there are no registers for a copy
        check.mark_safe<Width / 2>([&](int i) { return stage_sum(i); });
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < size(stage_sum); ++i) promote(total(i), inner(i));
    }
  }

  template <class Cluster, class Feed, class Accumulator>
  static TSR_DEVICE void multiply(Params const& params, CurrentWork& current, Feed& feed,
                                  Accumulator& total) {
    WorkTile const& work = *current.work;
    clear(total);
    Check check{{current.work}};
    check.begin();
    with_width(
        warp_uniform(work.width), std::integer_sequence<int, kTile, kTile / 2, kTile / 4>{},
        [&](auto width) { multiply_slice<width>(feed, total, warp_uniform(work.stages), check); });
    current.complete =
        conclude<kConsumers>(params, work.corner, work.number, work.slice,
                             check.column() / work.width, check.blocks(), total, check);
  }
};

template <class Kernel>
TSR_DEVICE void split(SplitParams const& params, Maps const& maps) {
  pdl_launch_dependents();
  // The previous kernel writes the list's length. With no list, the wait comes after the setup.
  if (params.list.length) pdl_wait();
  if (count_tiles(params)) run<Kernel, Split>(params, maps);
}

}  // namespace tsr::sm90
