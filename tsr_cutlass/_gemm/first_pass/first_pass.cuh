// The first pass, an FP16 GEMM: what its Hopper and mma.sync kernels share.
//
// Tensor Cores truncate, so the error bound needs the size of the running sums. K is cut at three
// levels: slices go to different blocks (split-K), a slice's pieces each start from zero, and a
// piece's segments each end in a checkpoint, which squares the running sums. docs/design/bound.md
// has the argument.
#pragma once

#include "split_k.cuh"
#include "sums.cuh"

namespace tsr {

// The depth of a piece's first segment, in the upper (0) or the lower (1) half of a tile's rows.
TSR_DEVICE int first_segment(FirstPassParams const& params, int half) {
  return half ? params.segment : params.early_segment;
}

// The corner of a cluster tile, which is the part of the result that one cluster computes.
template <int Height>
TSR_DEVICE Tile cluster_tile_at(FirstPassParams const& params, int number, int width) {
  if (!params.halved) {
    Tile const at = rasterize(number, blocks_of(params.m, Height), params.cluster_tiles_across,
                              blocks_of(params.raster, Height / kTile));
    return {at.batch, at.row * Height, at.column * width};
  }
  // A triangle is walked in squares, which may hold several cluster tiles. Folded in two, it is a
  // rectangle: each row has a long row of it, then a short one.
  int const square = max(Height, width), down = square / Height, held = down * (square / width);
  int const side = blocks_of(params.m, square), odd = side % 2, cluster_tile = number % held;
  Tile const at = rasterize(number / held, (side + 1) / 2, side + 1 - odd,
                            blocks_of(params.raster, square / kTile));
  int const length = side - at.row;
  int const row = at.column < length ? length - 1 : at.row - odd;
  int const column = at.column < length ? at.column : at.column - length;
  return {at.batch, row * square + cluster_tile % down * Height,
          column * square + cluster_tile / down * width};
}

// A work tile is one slice of one cluster tile. Those of a slice are adjacent, since they share
// panels.
struct SliceOfTile {
  int slice, cluster_tile;
};

TSR_DEVICE SliceOfTile slice_of_tile(FirstPassParams const& params, int work_id) {
  int const slice = params.split_k.slices == 1 ? 0 : work_id / params.cluster_tiles;
  return {slice, work_id - slice * params.cluster_tiles};
}

// Adds up a thread's pieces of K, and then its slices, outside the Tensor Cores. `sums` has the
// latest piece. `squares` has the checkpoints', and `Place::of(i)` says which of them takes sum i.
template <int Threads, int Count, int Squares, class Sums, class Place>
struct Pieces {
  static_assert(Squares <= 4 * kSquareQuads);
  FirstPassParams const& params;
  Sums& sums;
  float (&squares)[Squares];

  // A slice's slot also holds its earlier pieces. With one slice, each block of the grid has a
  // slot.
  TSR_DEVICE Slot<Threads> slot(int number) const {
    return {params.split_k, int64_t(number) * (kSquareQuads + 1 + Count / 4)};
  }

  TSR_DEVICE Slot<Threads> last_quad(int number) const {
    return {params.split_k, int64_t(number + 1) * (kSquareQuads + 1 + Count / 4) - 1};
  }

  TSR_DEVICE void keep(int number) const {
    slot(number).template store<Count>(sums, Count / 4, kSquareQuads);
  }

  // Adds stored sums to `sums`. That rounding loses a fraction of the total, as a segment does of
  // its running sum, so the total counts as one more checkpoint, with a smaller weight.
  TSR_DEVICE void add(int number) const {
    auto take = [&](int i, float kept) {
      float const weighted = (sums[i] += kept) * params.total_weight;
      squares[Place::of(i)] = fmaf(weighted, weighted, squares[Place::of(i)]);
    };
    slot(number).template load<Count>(take, Count / 4, kSquareQuads);
  }

  // Calls multiply(begin, depth), which must overwrite `sums`, for each piece of the slice that
  // `work()` gives. Returns whether `sums` then holds all of K. The block is number `rank` of the
  // `Blocks` in its cluster. Any `pending` entries are merged over the slices: see checkpoints.cuh.
  template <int Blocks, class Work, class Multiply, class... PendingEntries>
  TSR_DEVICE bool sum(Work work, int rank, Multiply multiply, PendingEntries&... pending) const {
    bool const sliced = params.split_k.slices > 1;
    auto block = [&] { return work().cluster_tile * Blocks + rank; };
    auto own = [&] {
      return sliced ? work().slice * params.cluster_tiles * Blocks + block()
                    : blockIdx.y * params.multiplying + blockIdx.x;
    };
#pragma unroll
    for (float& square : squares) square = 0;
#pragma unroll 1
    for (int done = 0;; done += params.piece) {
      auto left = [&] { return depth_of(params.split_k, work().slice, params.k) - done; };
      multiply(work().slice * params.split_k.depth + done, min(left(), params.piece));
      if (done) add(own());
      bool const ends = left() <= params.piece;
      if (ends && !sliced) return true;
      keep(own());
      if (ends) break;
    }
    slot(own()).template store<Squares>(squares);
    (pending.keep(last_quad(own())), ...);
    if (!arrives_last<Threads>(params.split_k, block())) return false;
#pragma unroll
    for (float& square : squares) square = 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] = 0;
#pragma unroll 1
    for (int slice = 0; slice < params.split_k.slices; ++slice) {
      int const number = slice * params.cluster_tiles * Blocks + block();
      slot(number).template load<Squares>([&](int i, float kept) { squares[i] += kept; });
      (pending.merge(last_quad(number)), ...);
      add(number);
    }
    return true;
  }
};

}  // namespace tsr
