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
TSR_DEVICE void take(RawParams const& params, int item, int row, int column) {
  extern __shared__ __align__(128) char memory[];
  // A whole tile has no registers to spare for its place, so it looks that up twice.
  auto find = [&] {
    ListedItem found(params, Block::kIsWhole ? opaque(item) : item);
    found.at.row += row, found.at.column += column;
    return found;
  };
  ListedItem const first = find();
  if (first.at.row >= params.m || first.at.column >= params.n) return;
  if (is_mirrored(params, first.at.row / kTile, first.at.column / kTile)) return;
  Block block{params, *reinterpret_cast<typename Block::SharedStorage*>(memory)};
  block.multiply(first.at, first.slice);
  ListedItem const again = find();
  block.write(again.at, again.slice);
}

// `T` is the type of the operands, and of C.
template <class T, bool TakesWholeTiles>
TSR_DEVICE void recover(Fp64Params const& params) {
  begin_kernel();
  int const items = length_of(params, params.list) * params.slices;
  int const down = params.m > kTile / 2,
            across = params.n > kTile / 2;  // whether a tile has two halves
  int whole = 0, work_id = blockIdx.x;
  if constexpr (TakesWholeTiles) {
    // Quarters spread a short last wave over more SMs.
    int const rest = items % params.wave;
    whole = 2 * rest <= params.wave ? items - rest : items;
    for (; work_id < whole; work_id += gridDim.x) take<Whole<T>>(params, work_id, 0, 0);
  }
  for (work_id -= whole; work_id < (items - whole) << (down + across); work_id += gridDim.x) {
    take<Quarter<T>>(params, whole + (work_id >> (down + across)), (work_id & down) * (kTile / 2),
                     (work_id >> down & across) * (kTile / 2));
  }
}

}  // namespace tsr::fp64
