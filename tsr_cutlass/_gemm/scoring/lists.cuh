// Writes the engines' lists of tiles.
#pragma once

#include <cub/block/block_scan.cuh>

#include "engines.cuh"

namespace tsr {

// A complex tile is two real ones side by side. If either is recovered, both are.
template <int Threads>
TSR_DEVICE void pair_tiles(ScoreJob const& call) {
  for (int index = threadIdx.x; index < call.tiles; index += Threads) {
    int const column = index % call.tiles_across;
    if (column % 2 || column + 1 == call.tiles_across) continue;
    bool const left = __ldcg(call.engines + index) == kFp16Engine;
    bool const right = __ldcg(call.engines + index + 1) == kFp16Engine;
    if (left != right) call.engines[index + right] = call.fallbacks[index + right];
  }
  __threadfence();
  __syncthreads();
}

TSR_DEVICE bool same_keys(ScoreJob const& call, int batch, int panel) {
  Operand const &a = call.a, &b = call.b;
  Survey const &of_a = a.surveys[panel_of(call, a, batch, panel)],
               &of_b = b.surveys[panel_of(call, b, batch, panel)];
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
TSR_DEVICE void pair_across_diagonal(ScoreJob const& call) {
#pragma unroll 1
  for (int index = threadIdx.x; index < call.tiles; index += Threads) {
    Tile const tile = tile_at(call, index);
    if (tile.row <= tile.column || is_mirrored(call, tile.column, tile.row)) continue;
    int const image = index_of(call, {tile.batch, tile.column, tile.row});
    bool const lower = __ldcg(call.engines + index) == kFp16Engine;
    if (lower == (__ldcg(call.engines + image) == kFp16Engine)) continue;
    if (same_keys(call, tile.batch, tile.row) && same_keys(call, tile.batch, tile.column)) {
      int const accepted = lower ? index : image;
      call.engines[accepted] = call.fallbacks[accepted];
    }
  }
  __threadfence();
  __syncthreads();
}

// One block compacts the flagged tiles in raster order. Each thread takes one run of that order.
template <int Threads>
TSR_DEVICE void write_lists(ScoreJob const& call) {
  using Scan = cub::BlockScan<int, Threads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage[kEngines];
  int const run = blocks_of(call.tiles, Threads), start = threadIdx.x * run;
  int places[kEngines] = {};
#pragma unroll 1
  for (int writes = 0; writes < 2; ++writes) {  // first it only counts
#pragma unroll 2
    for (int turn = start; turn < min(start + run, call.tiles); ++turn) {
      int const index = index_of(call, tile_at(call, TileList{}, turn));
      int const engine = __ldcg(call.engines + index);
      int place = 0;
#pragma unroll
      for (int e = kFp16Engine + 1; e < kEngines; ++e)
        place += e == engine ? places[e] : 0, places[e] += e == engine;
      if (writes && engine != kFp16Engine)
        call.lists.indices[(engine - 1) * call.tiles + place] = index;
    }
    if (writes) return;
#pragma unroll
    for (int engine = kFp16Engine + 1; engine < kEngines; ++engine) {
      int total;
      Scan(storage[engine]).ExclusiveSum(places[engine], places[engine], total);
      if (threadIdx.x == 0) call.lists.lengths[engine] = total;
    }
  }
}

// Every block calls this after its last change to a tile's engine, which its thread 0 made.
template <int Threads>
TSR_DEVICE void write_lists_last(ScoreJob const& call) {
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(call.finished, 1) == gridDim.x - 1;
    __threadfence();
  }
  if (!__syncthreads_or(last)) return;
  if (call.doubted && call.m == call.n) pair_across_diagonal<Threads>(call);
  if (call.is_complex) pair_tiles<Threads>(call);
  write_lists<Threads>(call);
}

}  // namespace tsr
