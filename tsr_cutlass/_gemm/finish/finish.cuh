// Applies the epilogue to the tiles whose engine wrote `raw`.
#pragma once

#include "visit.cuh"

namespace tsr {

// A block takes a tile of the band, and its warps take the strips.
template <class Tree>
TSR_DEVICE void finish(FinishParams const& params) {
  static_assert(kFinishThreads / 32 == kTile / kStripRows);
  __shared__ __align__(16) float scratch[kFinishThreads / 32][kStripRows * kStepColumns];
  Band const& band = params.band;
  begin_kernel();
#pragma unroll 1
  for (int i = 0; i < params.list_count; ++i) {
    int const length = length_of(band, params.lists[i]);
    for (int work_id = blockIdx.x; work_id < length; work_id += gridDim.x) {
      Tile const tile = tile_at(band, params.lists[i], work_id);
      int const row = tile.row * kTile + threadIdx.x / 32 * kStripRows,
                column = tile.column * kTile;
      if (row >= band.m || is_mirrored(band, tile.row, tile.column)) continue;
      Strip strip(params, band.first_matrix + tile.batch, band.first_row + row,
                  band.first_column + column, kStepsAcross, false);
      strip.scratch = scratch[threadIdx.x / 32];
      Real const* from =
          address<Real const>(params.raw, band.batch, tile.batch, row, column + threadIdx.x % 32);
      visit_strip<Tree>(strip, [&](int step) { return strip.load(from, params.raw, step); });
    }
  }
}

// Replaces an engine's list by one for each band, in that band's own tile numbers. A block takes a
// band. The order within a list changes no result, and is nearly the one that suits L2.
TSR_DEVICE void divide_list(DivideParams const& params) {
  __shared__ int length;
  int const bands_in_period = blocks_of(params.period, params.tiles_in_band);
  int const start = blockIdx.x % bands_in_period * params.tiles_in_band;
  int const first = blockIdx.x / bands_in_period * params.period + start;
  int const count = min(params.tiles_in_band, params.period - start);
  int const across = min(count, params.tiles_across), down = min(count / across, params.tiles_down);
  if (threadIdx.x == 0) length = 0;
  begin_kernel();
  __syncthreads();
  if (*params.list.length) {
    for (int work_id = threadIdx.x; work_id < count; work_id += kFinishThreads) {
      Tile const tile = rasterize(work_id, down, across, kListBand);
      int const index = (tile.batch * down + tile.row) * across + tile.column;
      if (params.engines[first + index] == params.engine)
        params.list.indices[first + atomicAdd(&length, 1)] = index;
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) params.lengths[blockIdx.x] = length;
}

}  // namespace tsr
