// The first pass on Hopper.
#pragma once

#include "checkpoints.cuh"
#include "first_pass.cuh"
#include "sm90.cuh"

namespace tsr::sm90 {

// The policy for sm90.cuh. It walks all cluster tiles in raster order.
struct FirstPass {
  using Params = FirstPassParams;
  static constexpr bool kCheckpoints = true;
  using Spare = summing::Scratch;
  struct SharedWork : WorkTile, Witness {
    int const* uneven[kTouchedPanels];  // see `find_uneven`
  };

  static TSR_DEVICE int work_count(Params const& params) {
    return params.cluster_tiles * params.split_k.slices;
  }

  // It waits before it lets scoring start, since scoring reads the cast before its own pdl_wait.
  static TSR_DEVICE bool begin(Params const& params) {
    pdl_wait();
    pdl_launch_dependents();
    return !warp_uniform(skips_first_pass(params.skip_pass));
  }

  static TSR_DEVICE int least_width(Params const& params) { return params.width; }

  template <class Cluster>
  static TSR_DEVICE void prepare(Params const& params, int work_id, SharedWork& work) {
    constexpr int kDown = size<0>(Cluster{}), kAcross = size<1>(Cluster{});
    auto const [slice, cluster_tile] = slice_of_tile(params, work_id);
    Tile corner = cluster_tile_at<kTile * kDown>(params, cluster_tile, params.width * kAcross);
    corner.row += blockIdx.x % kDown * kTile, corner.column += blockIdx.y * params.width;
    int const first = slice * (params.split_k.depth / kDepth);
    int const stages = blocks_of(depth_of(params.split_k, slice, params.k), kDepth);
    if (own_lane() < kTouchedPanels) work.uneven[own_lane()] = find_uneven(params, corner);
    if (own_lane() == 0)
      static_cast<WorkTile&>(work) = {corner, params.width, first, stages, slice, cluster_tile};
    work.written();
  }

  static TSR_DEVICE void before_loading(Params const&, int, int) {}

  // The spare warps sum the cast's statistics for scoring, in issue slots that nothing else wants.
  template <class Scratch>
  static TSR_DEVICE void run_spare_warp(Params const& params, int warp, Scratch& all) {
    if (!params.summing.sums.data || !begin(params)) return;
    Spare& scratch = all.spares[warp];
    int const blocks = params.blocks, block = blockIdx.y * gridDim.x + blockIdx.x;
    if (warp == kSpareWarps - 1) {
      summing::summarise_panels(params.summing, block, blocks);
      summing::compare_keys(params.summing, block, blocks, scratch);
    }
    summing::sum_over_k(params.summing, warp * blocks + block, kSpareWarps * blocks, scratch);
  }

  // Each step of the epilogue has its own squares, since a tile may end after any of them.
  struct SquarePlace {
    static constexpr TSR_DEVICE int of(int i) { return i / kStripRows * 2 + i % 4 / 2; }
  };

  // Multiplies `length` of the piece's `left` stages, and then takes a checkpoint.
  //
  // Storing a block takes as long as multiplying six stages. So the lower warpgroup holds back its
  // last `held` stages until the upper one is done, and then each multiplies while the other
  // stores. The pipeline has more stages than that, so the upper one can finish this piece, but not
  // a second.
  template <int Width, class Feed, class Accumulator, int Squares>
  static TSR_DEVICE void multiply_segment(Feed& feed, Accumulator& sums, float (&squares)[Squares],
                                          int length, int left, int held) {
    constexpr int kLeadBarrier = 14;  // which CUTLASS leaves free
    int const half = own_half();
    auto wait_for_lead = [&](int i) {
      if (half && left - i == held) barrier_sync<kConsumers>(kLeadBarrier);
    };
    auto end_lead = [&](int i) {
      if (!half && held && left - i == 1) barrier_arrive<kConsumers>(kLeadBarrier);
    };
    feed.template multiply_stages<Width>(sums, length, true, wait_for_lead, end_lead);
    CUTLASS_PRAGMA_UNROLL
    for (int i = 0; i < Width / 2; ++i)
      squares[SquarePlace::of(i)] = fmaf(sums(i), sums(i), squares[SquarePlace::of(i)]);
  }

  template <class Cluster, class Feed, class Accumulator>
  static TSR_DEVICE void multiply(Params const& params, CurrentWork& current, Feed& feed,
                                  Accumulator& sums) {
    constexpr int kWidest = Feed::kWidest, kSteps = kWidest / kStepColumns;
    float squares[2 * kSteps];
    Pieces<kConsumers, kWidest / 2, 2 * kSteps, Accumulator, SquarePlace> const pieces{params, sums,
                                                                                       squares};
    auto own = [&] { return SliceOfTile{current.work->slice, current.work->number}; };
    PendingEntries<kWidest> pending(static_cast<SharedWork const*>(current.work)->uneven);
    auto multiply_piece = [&](int, int depth) {
      clear(sums);
      int left = blocks_of(depth, kDepth), length = first_segment(params, own_half()) / kDepth;
      int const held = left > params.lead ? params.lead : 0;
      CUTLASS_PRAGMA_NO_UNROLL
      for (; left > 0; left -= length, length = params.segment / kDepth) {
        with_width(params.width, FirstPassWidths{}, [&](auto width) {
          multiply_segment<width>(feed, sums, squares, min(left, length), left, held);
        });
        if (__builtin_expect(pending.matter(), false))
          pending.clear(params, own_corner(current), sums);
      }
    };
    current.complete =
        pieces.template sum<size(Cluster{})>(own, block_rank_in_cluster(), multiply_piece, pending);
    if (current.complete && pending.matter()) pending.record(params, own_corner(current));
    int const in_first = steps_to_next_tile(current.work->corner.column);
    current.squares[0] = current.squares[1] = {};
    CUTLASS_PRAGMA_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (step * kStepColumns >= params.width) continue;
      auto add = [&](float2& to) { to.x += squares[2 * step], to.y += squares[2 * step + 1]; };
      step < in_first ? add(current.squares[0]) : add(current.squares[1]);
    }
  }
};

}  // namespace tsr::sm90
