// The split engine on Hopper.
#pragma once

#include "sm90.cuh"
#include "split.cuh"

namespace tsr::sm90 {

// The policy for sm90.cuh. It walks its list of tiles once for each slice of K.
struct Split {
  using Params = SplitParams;
  static constexpr bool kCheckpoints = false;
  static constexpr int kNotesBarrier = 13;  // which CUTLASS leaves free
  struct Spare {};
  struct SharedWork : WorkTile {
    TileNotes notes;
  };
  struct Place {
    WorkTile const* const& work;

    TSR_DEVICE TileNotes const& notes() const {
      return static_cast<SharedWork const*>(work)->notes;
    }
    TSR_DEVICE int row() const { return own_thread() % kConsumers / 32 * kStripRows; }
    TSR_DEVICE int column() const { return unsigned(work->corner.column) % kTile; }
    TSR_DEVICE int blocks() const { return unsigned(work->width) / 8; }
  };
  using Check = SplitCheck<1, Place>;
  static_assert(2 * kPromotion == kDepth);

  // Where the last wave has few tiles, narrower blocks share each. Every entry still sums in the
  // same order. A tile's slices must all be shared alike.
  struct Waves {
    int tiles, whole, rest, shift;  // the rest are in 2^shift parts

    TSR_DEVICE explicit Waves(Params const& params) : tiles(warp_uniform(count_tiles(params))) {
      static_assert(kMostParts == 4);
      int const items = tiles * params.split_k.slices;
      rest = unsigned(items) % gridDim.x, whole = items - rest;
      shift = whole && params.split_k.slices > 1
                  ? 0
                  : (4 * rest <= gridDim.x) + (2 * rest <= gridDim.x);
    }
  };

  static TSR_DEVICE int work_count(Params const& params) {
    Waves const waves(params);
    return waves.whole + (waves.rest << waves.shift);
  }

  static TSR_DEVICE bool begin(Params const&) {
    pdl_wait();
    return true;
  }

  static TSR_DEVICE int least_width(Params const&) { return kTile / kMostParts; }

  // The work tile's `number` is the tile's place in the list.
  static TSR_DEVICE WorkTile work_tile(Params const& params, int work_id) {
    Waves const waves(params);
    int listed = work_id, slice = 0, part = 0, width = kTile;
    if (int const past = work_id - waves.whole; past >= 0) {
      listed = waves.whole + (past >> waves.shift);
      part = past & (1 << waves.shift) - 1, width >>= waves.shift;
    }
    if (params.split_k.slices > 1) slice = listed / waves.tiles, listed %= waves.tiles;
    Tile const at = listed_tile(params, listed);
    return {{at.batch, at.row * kTile, at.column * kTile + part * width},
            width,
            slice * (params.split_k.depth / kPromotion),
            blocks_of(depth_of(params.split_k, slice, params.k), kPromotion),
            slice,
            listed};
  }

  // The loading warp only waits for the spare warp, which writes the work tile and its notes.
  template <class Cluster>
  static TSR_DEVICE void prepare(Params const&, int, SharedWork&) {
    barrier_sync<2 * 32>(kNotesBarrier);
  }

  // Writing the notes takes longer than draining the pipeline, so this warp works one tile ahead. A
  // tile that needs the fallback gets one stage, which only publishes its WorkTile.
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
      entry.notes.write(params, {at.batch, at.row / kTile, at.column / kTile});
      if (own_lane() == 0 && entry.notes.needs_fallback) entry.stages = 1;
      __syncwarp();
      barrier_sync<2 * 32>(kNotesBarrier);
    }
  }

  // The blocks of a wave share panels through L2, but only while they are at the same depth. So
  // each waits for the rest to begin. The wait is bounded, since they may not all be running.
  static TSR_DEVICE void before_loading(Params const& params, int work_id, int stages) {
    constexpr int kLeastStages = 256, kCyclesPerStage = 64;  // a stage takes about 800
    if (params.k < kLeastStages * kPromotion || params.split_k.slices > 1) return;
    int const wave_end = min(work_id - blockIdx.x + gridDim.x, count_tiles(params));
    int64_t const deadline = clock64() + int64_t(stages) * kCyclesPerStage;
    atomicAdd(params.begun, 1);
    while (__ldcv(params.begun) < wave_end && clock64() < deadline) __nanosleep(100);
  }

  // A stage holds high, low, high, low parts. The small products go first, since each addition to a
  // large sum truncates. Their sum is promoted in two levels, because one long chain of equal terms
  // would round the same way each time.
  //
  // The two warpgroups ping-pong, so that one multiplies while the other adds. Without the barriers
  // they can fall into step, which costs a fifth of the speed.
  template <int Width, class Feed, class Accumulator>
  static TSR_DEVICE void multiply_slice(Feed& feed, Accumulator& total, int stages, Check& check) {
    constexpr int kInnerStages = 16, kTurnBarriers = 14;  // 14 and 15, which CUTLASS leaves free
    int const half = own_half();
    auto pass_turn = [&] { barrier_arrive<kConsumers>(kTurnBarriers + 1 - half); };
    if (half) pass_turn();
    Tensor part = make_tensor<float>(Int<Width / 2>{}), inner = make_tensor_like(part);
    clear(inner);
    CUTLASS_PRAGMA_NO_UNROLL
    for (; stages > 0; stages -= kInnerStages) {
      unsigned raises = check.raises();  // its halves swap at each stage
      CUTLASS_PRAGMA_NO_UNROLL
      for (int left = min(stages, kInnerStages); left > 0; --left, ++feed.read) {
        feed.pipeline.consumer_wait(feed.read);
        barrier_sync<kConsumers>(kTurnBarriers + half);
        warpgroup_fence_operand(part);
        warpgroup_arrive();
        CUTLASS_PRAGMA_UNROLL
        for (int k = 0; k < 4; ++k) feed.template multiply<Width>(part, k, k ^ 1, k > 0);
        feed.template multiply<Width>(part, 0, 0, true);
        feed.template multiply<Width>(part, 2, 2, true);
        warpgroup_commit_batch();
        if (!(half && left == 1 && stages <= kInnerStages)) pass_turn();  // none after the last
        warpgroup_wait<0>();
        warpgroup_fence_operand(part);
        feed.pipeline.consumer_release(feed.read);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < size(part); ++i)
          inner(i) = fmaf(part(i), raised_one(raises, i / 2 % 2), inner(i));
        raises = __funnelshift_l(raises, raises, 16);
      }
      if (__builtin_expect(check.pending.remain(), false)) {
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < size(part); ++i) part(i) = fmaxf(fabsf(inner(i)), fabsf(part(i)));
        warpgroup_fence_operand(part);  // in place, since there are no registers for a copy
        check.clear<Width / 2>([&](int i) { return part(i); });
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < size(part); ++i) promote(total(i), inner(i));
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
  if (params.list.length) pdl_wait();  // or else its setup overlaps the previous kernel
  if (count_tiles(params)) run<Kernel, Split>(params, maps);
}

}  // namespace tsr::sm90
