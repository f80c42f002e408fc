// Writes the engines' lists of tiles.
#pragma once

#include <cub/block/block_scan.cuh>

#include "engines.cuh"

namespace tsr {

// A complex tile is two real ones side by side. If either is recovered, both are.
template <int Threads>
TSR_DEVICE void pair_tiles(ScoreParams const& params) {
  for (int index = threadIdx.x; index < params.tiles; index += Threads) {
    int const column = index % params.tiles_across;
    if (column % 2 || column + 1 == params.tiles_across) continue;
    bool const left = __ldcg(params.engines + index) == kFp16Engine;
    bool const right = __ldcg(params.engines + index + 1) == kFp16Engine;
    if (left != right) params.engines[index + right] = params.fallbacks[index + right];
  }
  __threadfence();
  __syncthreads();
}

TSR_DEVICE bool same_keys(ScoreParams const& params, int batch, int panel) {
  Operand const &a = params.a, &b = params.b;
  PanelInfo const &of_a = a.infos[panel_of(params, a, batch, panel)],
                  &of_b = b.infos[panel_of(params, b, batch, panel)];
#pragma unroll 1
  for (int row = 0; row < kTile; row += 4) {
    uint4 const x = *reinterpret_cast<uint4 const*>(of_a.keys + row);
    uint4 const y = *reinterpret_cast<uint4 const*>(of_b.keys + row);
    if ((x.x ^ y.x) | (x.y ^ y.y) | (x.z ^ y.z) | (x.w ^ y.w)) return false;
  }
  return true;
}

// Where the keys show that B is a copy of A's transpose, recovers both a tile and its mirror image
// if either is flagged. Otherwise the result would be asymmetric by the accepted tile's error.
template <int Threads>
TSR_DEVICE void pair_across_diagonal(ScoreParams const& params) {
#pragma unroll 1
  for (int index = threadIdx.x; index < params.tiles; index += Threads) {
    Tile const tile = tile_at(params, index);
    if (tile.row <= tile.column || is_mirrored(params, tile.column, tile.row)) continue;
    int const image = index_of(params, {tile.batch, tile.column, tile.row});
    bool const lower = __ldcg(params.engines + index) == kFp16Engine;
    if (lower == (__ldcg(params.engines + image) == kFp16Engine)) continue;
    if (same_keys(params, tile.batch, tile.row) && same_keys(params, tile.batch, tile.column)) {
      int const accepted = lower ? index : image;
      params.engines[accepted] = params.fallbacks[accepted];
    }
  }
  __threadfence();
  __syncthreads();
}

// One block compacts the flagged tiles in raster order. Each thread takes one run of that order.
template <int Threads>
TSR_DEVICE void write_lists(ScoreParams const& params) {
  using Scan = cub::BlockScan<int, Threads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage[kEngines];
  int const run = blocks_of(params.tiles, Threads), start = threadIdx.x * run;
  int places[kEngines] = {};
#pragma unroll 1
  for (int writes = 0; writes < 2; ++writes) {  // first it only counts
#pragma unroll 2
    for (int work_id = start; work_id < min(start + run, params.tiles); ++work_id) {
      int const index = index_of(params, tile_at(params, TileList{}, work_id));
      int const engine = __ldcg(params.engines + index);
      int place = 0;
#pragma unroll
      for (int e = kFp16Engine + 1; e < kEngines; ++e)
        place += e == engine ? places[e] : 0, places[e] += e == engine;
      if (writes && engine != kFp16Engine)
        params.lists.indices[(engine - 1) * params.tiles + place] = index;
    }
    if (writes) return;
#pragma unroll
    for (int engine = kFp16Engine + 1; engine < kEngines; ++engine) {
      int total;
      Scan(storage[engine]).ExclusiveSum(places[engine], places[engine], total);
      if (threadIdx.x == 0) params.lists.lengths[engine] = total;
    }
  }
}

// Every block calls this after its last change to a tile's engine, which its thread 0 made.
template <int Threads>
TSR_DEVICE void write_lists_last(ScoreParams const& params) {
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(params.finished, 1) == gridDim.x - 1;
    __threadfence();
  }
  if (!__syncthreads_or(last)) return;
  if (params.needs_check && params.m == params.n) pair_across_diagonal<Threads>(params);
  if (params.is_complex) pair_tiles<Threads>(params);
  write_lists<Threads>(params);
}

}  // namespace tsr
