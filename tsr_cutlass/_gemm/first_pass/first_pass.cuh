// The first pass, an FP16 GEMM: what its Hopper and mma.sync kernels share.
//
// Tensor Cores truncate, so the error bound needs the size of the running sums. K is cut at three
// levels: slices go to different blocks (split-K), a slice's pieces each start from zero, and a
// piece's segments each end in a checkpoint, which squares the running sums. docs/design/bound.md
// has the argument.
#pragma once

#include "slices.cuh"
#include "sums.cuh"

namespace tsr {

// The depth of a piece's first segment, in the upper (0) or the lower (1) half of a tile's rows.
TSR_DEVICE int first_segment(FirstPassJob const& job, int half) {
  return half ? job.segment : job.early_segment;
}

// The corner of a cluster tile, which is the part of the result that one cluster computes.
template <int Height>
TSR_DEVICE Tile patch_at(FirstPassJob const& job, int number, int width) {
  if (!job.halved) {
    Tile const at = rasterize(number, blocks_of(job.m, Height), job.patches_across,
                              blocks_of(job.raster, Height / kTile));
    return {at.batch, at.row * Height, at.column * width};
  }
  // A triangle is walked in squares, which may hold several patches. Folded in two, it is a
  // rectangle: each row has a long row of it, then a short one.
  int const square = max(Height, width), down = square / Height, held = down * (square / width);
  int const side = blocks_of(job.m, square), odd = side % 2, patch = number % held;
  Tile const at = rasterize(number / held, (side + 1) / 2, side + 1 - odd,
                            blocks_of(job.raster, square / kTile));
  int const length = side - at.row;
  int const row = at.column < length ? length - 1 : at.row - odd;
  int const column = at.column < length ? at.column : at.column - length;
  return {at.batch, row * square + patch % down * Height, column * square + patch / down * width};
}

// A work tile is one slice of one cluster tile. Those of a slice are adjacent, since they share
// panels.
struct SliceOfPatch {
  int slice, patch;
};

TSR_DEVICE SliceOfPatch slice_of_patch(FirstPassJob const& job, int turn) {
  int const slice = job.slices.slices == 1 ? 0 : turn / job.patches;
  return {slice, turn - slice * job.patches};
}

// Adds up a thread's pieces of K, and then its slices, outside the Tensor Cores. `sums` has the
// latest piece. `squares` has the checkpoints', and `Place::of(i)` says which of them takes sum i.
template <int Threads, int Count, int Squares, class Sums, class Place>
struct Pieces {
  static_assert(Squares <= 4 * kSquareQuads);
  FirstPassJob const& job;
  Sums& sums;
  float (&squares)[Squares];

  // A slice's slot also holds its earlier pieces. With one slice, each block of the grid has a
  // slot.
  TSR_DEVICE Slot<Threads> slot(int number) const {
    return {job.slices, int64_t(number) * (kSquareQuads + 1 + Count / 4)};
  }

  TSR_DEVICE Slot<Threads> last_quad(int number) const {
    return {job.slices, int64_t(number + 1) * (kSquareQuads + 1 + Count / 4) - 1};
  }

  TSR_DEVICE void keep(int number) const {
    slot(number).template store<Count>(sums, Count / 4, kSquareQuads);
  }

  // Adds stored sums to `sums`. That rounding loses a fraction of the total, as a segment does of
  // its running sum, so the total counts as one more checkpoint, with a smaller weight.
  TSR_DEVICE void add(int number) const {
    auto take = [&](int i, float kept) {
      float const weighted = (sums[i] += kept) * job.total_weight;
      squares[Place::of(i)] = fmaf(weighted, weighted, squares[Place::of(i)]);
    };
    slot(number).template load<Count>(take, Count / 4, kSquareQuads);
  }

  // Calls multiply(begin, depth), which must overwrite `sums`, for each piece of the slice that
  // `work()` gives. Returns whether `sums` then holds all of K. The block is number `rank` of the
  // `Blocks` in its cluster. Any `pending` entries are merged over the slices: see checkpoints.cuh.
  template <int Blocks, class Turn, class Multiply, class... Doubts>
  TSR_DEVICE bool sum(Turn turn, int rank, Multiply multiply, Doubts&... doubts) const {
    bool const sliced = job.slices.slices > 1;
    auto block = [&] { return turn().patch * Blocks + rank; };
    auto own = [&] {
      return sliced ? turn().slice * job.patches * Blocks + block()
                    : blockIdx.y * job.multiplying + blockIdx.x;
    };
#pragma unroll
    for (float& square : squares) square = 0;
#pragma unroll 1
    for (int done = 0;; done += job.piece) {
      auto left = [&] { return depth_of(job.slices, turn().slice, job.k) - done; };
      multiply(turn().slice * job.slices.depth + done, min(left(), job.piece));
      if (done) add(own());
      bool const ends = left() <= job.piece;
      if (ends && !sliced) return true;
      keep(own());
      if (ends) break;
    }
    slot(own()).template store<Squares>(squares);
    (doubts.keep(last_quad(own())), ...);
    if (!arrives_last<Threads>(job.slices, block())) return false;
#pragma unroll
    for (float& square : squares) square = 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] = 0;
#pragma unroll 1
    for (int slice = 0; slice < job.slices.slices; ++slice) {
      int const number = slice * job.patches * Blocks + block();
      slot(number).template load<Squares>([&](int i, float kept) { squares[i] += kept; });
      (doubts.merge(last_quad(number)), ...);
      add(number);
    }
    return true;
  }
};

}  // namespace tsr
