// Applies the epilogue to the tiles whose engine wrote `raw`.
#pragma once

#include "visit.cuh"

namespace tsr {

// A block takes a tile of the band, and its warps take the strips.
template <class Tree>
TSR_DEVICE void finish(FinishJob const& job) {
  static_assert(kFinishThreads / 32 == kTile / kStripRows);
  __shared__ __align__(16) float scratch[kFinishThreads / 32][kStripRows * kStepColumns];
  Band const& band = job.band;
  begin_kernel();
#pragma unroll 1
  for (int i = 0; i < job.list_count; ++i) {
    int const length = length_of(band, job.lists[i]);
    for (int turn = blockIdx.x; turn < length; turn += gridDim.x) {
      Tile const tile = tile_at(band, job.lists[i], turn);
      int const row = tile.row * kTile + threadIdx.x / 32 * kStripRows,
                column = tile.column * kTile;
      if (row >= band.m || is_mirrored(band, tile.row, tile.column)) continue;
      Strip strip(job, band.first_matrix + tile.batch, band.first_row + row,
                  band.first_column + column, kStepsAcross, false);
      strip.scratch = scratch[threadIdx.x / 32];
      Real const* from =
          address<Real const>(job.raw, band.batch, tile.batch, row, column + threadIdx.x % 32);
      visit_strip<Tree>(strip, [&](int step) { return strip.load(from, job.raw, step); });
    }
  }
}

// Replaces an engine's list by one for each band, in that band's own tile numbers. A block takes a
// band. The order within a list changes no result, and is nearly the one that suits L2.
TSR_DEVICE void divide_list(DivideJob const& job) {
  __shared__ int length;
  int const bands_in_period = blocks_of(job.period, job.tiles_in_band);
  int const start = blockIdx.x % bands_in_period * job.tiles_in_band;
  int const first = blockIdx.x / bands_in_period * job.period + start;
  int const count = min(job.tiles_in_band, job.period - start);
  int const across = min(count, job.tiles_across), down = min(count / across, job.tiles_down);
  if (threadIdx.x == 0) length = 0;
  begin_kernel();
  __syncthreads();
  if (*job.list.length) {
    for (int turn = threadIdx.x; turn < count; turn += kFinishThreads) {
      Tile const tile = rasterize(turn, down, across, kListBand);
      int const index = (tile.batch * down + tile.row) * across + tile.column;
      if (job.engines[first + index] == job.engine)
        job.list.indices[first + atomicAdd(&length, 1)] = index;
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) job.lengths[blockIdx.x] = length;
}

}  // namespace tsr
