// The FP64 engine. Its blocks take whole tiles or quarters, and either gives the same bits.
#pragma once

#include "fp64_block.cuh"

namespace tsr::fp64 {

template <class T>
using Whole = Block<T, kTile, kWholeStages>;
template <class T>
using Quarter = Block<T, kTile / 2, kQuarterStages>;

// The block at `row` and `column` of an item's tile.
template <class Block>
TSR_DEVICE void take(RawJob const& job, int item, int row, int column) {
  extern __shared__ __align__(128) char memory[];
  // A whole tile has no registers to spare for its place, so it looks that up twice.
  auto find = [&] {
    ListedItem found(job, Block::kIsWhole ? afresh(item) : item);
    found.at.row += row, found.at.column += column;
    return found;
  };
  ListedItem const first = find();
  if (first.at.row >= job.m || first.at.column >= job.n) return;
  if (is_mirrored(job, first.at.row / kTile, first.at.column / kTile)) return;
  Block block{job, *reinterpret_cast<typename Block::SharedStorage*>(memory)};
  block.multiply(first.at, first.slice);
  ListedItem const again = find();
  block.write(again.at, again.slice);
}

// `T` is the type of the operands, and of C.
template <class T, bool TakesWholeTiles>
TSR_DEVICE void recover(Fp64Job const& job) {
  begin_kernel();
  int const items = length_of(job, job.list) * job.slices;
  int const down = job.m > kTile / 2, across = job.n > kTile / 2;  // whether a tile has two halves
  int whole = 0, turn = blockIdx.x;
  if constexpr (TakesWholeTiles) {
    // Quarters spread a short last wave over more SMs.
    int const rest = items % job.wave;
    whole = 2 * rest <= job.wave ? items - rest : items;
    for (; turn < whole; turn += gridDim.x) take<Whole<T>>(job, turn, 0, 0);
  }
  for (turn -= whole; turn < (items - whole) << (down + across); turn += gridDim.x) {
    take<Quarter<T>>(job, whole + (turn >> (down + across)), (turn & down) * (kTile / 2),
                     (turn >> down & across) * (kTile / 2));
  }
}

}  // namespace tsr::fp64
