// Finds a tile that must fail the underflow check, before the split engine multiplies it. One warp
// computes S = |A|*|B| for the few entries that are most at risk. The engine passes an entry only
// if a lower bound on S reaches the entry's need (see underflow.cuh), so a smaller S must fail.
#pragma once

#include "split.cuh"

namespace tsr::probe {

constexpr int kRows = 4;           // how many rows are tried, each against the worst column
constexpr int kLeastDepth = 2048;  // of K. With less, a probe takes about as long as its tile

// Ranks a panel's `wanted` rows by how many of their values may underflow. Returns the greatest key
// below `limit`, or -1. A key is the count's BF16 bits, which sort as it does, and then the row.
template <class Wanted>
TSR_DEVICE int worst_below(int limit, RowProfile const* profiles, Wanted wanted) {
  int worst = -1;
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < kTile; i += 32) {
    if (int const key = profiles[i].tinier * kTile + i; wanted(i) && key < limit)
      worst = max(worst, key);
  }
  return __reduce_max_sync(kWholeWarp, worst);
}

// Sets `needs_fallback` if one of those entries must fail. Inlined, it would lie before the loading
// warp's code, which slows small products by about a microsecond.
inline __device__ __noinline__ void search(SplitParams const& params, Tile tile, TileNeeds& needs) {
  auto profiles = [&](int side, Panels const& x, int number) {
    return params.profiles[side] + int64_t(panel_of(params, x, tile.batch, number)) * kTile;
  };
  int const column = worst_below(INT_MAX, profiles(1, params.b, tile.column),
                                 [&](int i) { return needs.weights[i]; });
  if (column < 0) return;
  // The sum must not understate S: 1% covers the low parts, and the second term its roundings.
  float const margin = 1.01f + params.k * 0x1p-28f;
#pragma unroll 1
  for (int tried = 0, key = INT_MAX; tried < kRows; ++tried) {
    key = worst_below(key, profiles(0, params.a, tile.row),
                      [&](int i) { return needs.rows[i].entry; });
    if (key < 0) return;
    int const row = unsigned(key) % kTile;
    float const need = widened(needs.rows[row].entry);
    if (size_of_entry<1>(params, needs.parts, row, unsigned(column) % kTile, need) * margin <
        need) {
      if (threadIdx.x % 32 == 0) needs.needs_fallback = true;
      return;
    }
  }
}

// Run by the warp that has just written `needs`. It may set their `needs_fallback`.
TSR_DEVICE void run(SplitParams const& params, Tile tile, TileNeeds& needs) {
  __syncwarp();
  if (__builtin_expect(needs.plain, true) || needs.needs_fallback) return;
  if (params.k >= kLeastDepth && params.split_k.slices == 1) search(params, tile, needs);
}

}  // namespace tsr::probe
