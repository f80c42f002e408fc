// Applies the epilogue to the tiles whose engine wrote `raw`, after summing their slices of K.
#pragma once

#include "strips.cuh"

namespace tsr {

// A warp takes one step of one strip at a time, so that even a single tile spreads over many SMs.
template <class Tree>
TSR_DEVICE void finish(Call const& call) {
  constexpr int kWarps = kFinishThreads / 32;
  begin_kernel();
  TileList const list(call, kFp32Engine, kFp64Engine);
  for (int64_t item = blockIdx.x * kWarps + threadIdx.x / 32;
       item < int64_t(list.count) * kStepsInTile; item += gridDim.x * kWarps) {
    Tile const tile = list.at(call, item / kStepsInTile);
    int const row = tile.row * kTile + item % kStepsInTile / kStepsAcross * kStripRows;
    int const column = tile.column * kTile + item % kStepsAcross * kStepColumns;
    if (row >= call.m || column >= call.n) continue;
    Strip const strip(call, tile.batch, row, column, 1);
    visit_strip<Tree>(strip, [&](int) {
      Real const* from = strip.address<Real const>(call.raw);
      Fragment total = strip.load(from, call.raw, 0), part;
      part.clear();
#pragma unroll 4
      for (int slice = 1; slice < call.slices; ++slice) {
        Fragment const next = strip.load(from + slice * call.slice_stride, call.raw, 0);
#pragma unroll
        for (int i = 0; i < kStripRows; ++i) {  // Kahan's sum, which must not turn inf into NaN
          Real const addend = next[i] + part[i], sum = total[i] + addend;
          part[i] = isfinite(sum) ? addend - (sum - total[i]) : 0;
          total[i] = sum;
        }
      }
      return total;
    });
  }
}

}  // namespace tsr
