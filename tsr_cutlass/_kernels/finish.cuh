// Applies the epilogue to the tiles whose engine wrote `raw`.
#pragma once

#include "strips.cuh"

namespace tsr {

// A block takes a tile, and its warps take the strips.
template <class Tree>
TSR_DEVICE void finish(Call const& call) {
  static_assert(kFinishThreads / 32 == kTile / kStripRows);
  begin_kernel();
  TileList const list(call, kFp32Engine, kFp64Engine);
  for (int turn = blockIdx.x; turn < list.count; turn += gridDim.x) {
    Tile const tile = list.at(call, turn);
    int const row = tile.row * kTile + threadIdx.x / 32 * kStripRows;
    if (row >= call.m) continue;
    Strip const strip(call, tile.batch, row, tile.column * kTile, kStepsAcross, false);
    Real const* from = strip.address<Real const>(call.raw);
    visit_strip<Tree>(strip, [&](int step) { return strip.load(from, call.raw, step); });
  }
}

}  // namespace tsr
