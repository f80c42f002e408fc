// The split engine on Hopper.
#pragma once

#include "sm90.cuh"
#include "split.cuh"

namespace tsr::sm90 {

// The policy for sm90.cuh. It walks its list of tiles once for each slice of K.
struct Split {
  using Job = SplitJob;
  static constexpr bool kCheckpoints = false;
  static constexpr int kNotesBarrier = 13;  // which CUTLASS leaves free
  struct Spare {};
  struct Noted : Order {
    TileNotes notes;
  };
  struct Place {
    Order const* const& order;

    TSR_DEVICE TileNotes const& notes() const { return static_cast<Noted const*>(order)->notes; }
    TSR_DEVICE int row() const { return own_thread() % kConsumers / 32 * kStripRows; }
    TSR_DEVICE int column() const { return unsigned(order->corner.column) % kTile; }
    TSR_DEVICE int blocks() const { return unsigned(order->width) / 8; }
  };
  using Check = SplitCheck<1, Place>;
  static_assert(2 * kPromotion == kDepth);

  // Where the last wave has few tiles, narrower blocks share each. Every entry still sums in the
  // same order. A tile's slices must all be shared alike.
  struct Waves {
    int tiles, whole, rest, shift;  // the rest are in 2^shift parts

    TSR_DEVICE explicit Waves(Job const& job) : tiles(warp_uniform(count_tiles(job))) {
      static_assert(kMostParts == 4);
      int const items = tiles * job.slices.slices;
      rest = unsigned(items) % gridDim.x, whole = items - rest;
      shift =
          whole && job.slices.slices > 1 ? 0 : (4 * rest <= gridDim.x) + (2 * rest <= gridDim.x);
    }
  };

  static TSR_DEVICE int turns(Job const& job) {
    Waves const waves(job);
    return waves.whole + (waves.rest << waves.shift);
  }

  static TSR_DEVICE bool begin(Job const&) {
    await_previous_kernel();
    return true;
  }

  static TSR_DEVICE int least_width(Job const&) { return kTile / kMostParts; }

  // The work tile's `number` is the tile's place in the list.
  static TSR_DEVICE Order order(Job const& job, int turn) {
    Waves const waves(job);
    int listed = turn, slice = 0, part = 0, width = kTile;
    if (int const past = turn - waves.whole; past >= 0) {
      listed = waves.whole + (past >> waves.shift);
      part = past & (1 << waves.shift) - 1, width >>= waves.shift;
    }
    if (job.slices.slices > 1) slice = listed / waves.tiles, listed %= waves.tiles;
    Tile const at = listed_tile(job, listed);
    return {{at.batch, at.row * kTile, at.column * kTile + part * width},
            width,
            slice * (job.slices.depth / kPromotion),
            blocks_of(depth_of(job.slices, slice, job.k), kPromotion),
            slice,
            listed};
  }

  // The loading warp only waits for the spare warp, which writes the work tile and its notes.
  template <class Cluster>
  static TSR_DEVICE void prepare(Job const&, int, Noted&) {
    barrier_sync<2 * 32>(kNotesBarrier);
  }

  // Writing the notes takes longer than draining the pipeline, so this warp works one tile ahead. A
  // tile that needs the fallback gets one stage, which only publishes its WorkTile.
  template <class Scratch>
  static TSR_DEVICE void on_the_side(Job const& job, int warp, Scratch& scratch) {
    if (warp) return;
    int const all = turns(job);
    for (int turn = blockIdx.x, taken = 0; turn < all; turn += gridDim.x, ++taken) {
      Noted& noted = scratch.orders[taken % kOrders];
      Order const own = order(job, turn);
      Tile const at = own.corner;
      if (own_lane() == 0) static_cast<Order&>(noted) = own;
      await_previous_kernel();
      noted.notes.write(job, {at.batch, at.row / kTile, at.column / kTile});
      if (own_lane() == 0 && noted.notes.hopeless) noted.stages = 1;
      __syncwarp();
      barrier_sync<2 * 32>(kNotesBarrier);
    }
  }

  // The blocks of a wave share panels through L2, but only while they are at the same depth. So
  // each waits for the rest to begin. The wait is bounded, since they may not all be running.
  static TSR_DEVICE void before_loading(Job const& job, int turn, int stages) {
    constexpr int kLeastStages = 256, kCyclesPerStage = 64;  // a stage takes about 800
    if (job.k < kLeastStages * kPromotion || job.slices.slices > 1) return;
    int const wave_end = min(turn - blockIdx.x + gridDim.x, count_tiles(job));
    int64_t const deadline = clock64() + int64_t(stages) * kCyclesPerStage;
    atomicAdd(job.begun, 1);
    while (__ldcv(job.begun) < wave_end && clock64() < deadline) __nanosleep(100);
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
      if (__builtin_expect(check.doubts.remain(), false)) {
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
  static TSR_DEVICE void multiply(Job const& job, Turn& turn, Feed& feed, Accumulator& total) {
    Order const& order = *turn.order;
    clear(total);
    Check check{{turn.order}};
    check.begin();
    with_width(
        warp_uniform(order.width), std::integer_sequence<int, kTile, kTile / 2, kTile / 4>{},
        [&](auto width) { multiply_slice<width>(feed, total, warp_uniform(order.stages), check); });
    turn.complete =
        conclude<kConsumers>(job, order.corner, order.number, order.slice,
                             check.column() / order.width, check.blocks(), total, check);
  }
};

template <class Kernel>
TSR_DEVICE void split(SplitJob const& job, Maps const& maps) {
  admit_next_kernel();
  if (job.list.length) await_previous_kernel();  // or else its setup overlaps the previous kernel
  if (count_tiles(job)) run<Kernel, Split>(job, maps);
}

}  // namespace tsr::sm90
