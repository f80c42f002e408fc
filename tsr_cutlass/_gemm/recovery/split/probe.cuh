// Finds a tile that must fail the underflow check, before the split engine multiplies it. One warp
// computes S = |A|*|B| for the few entries that are most at risk. The engine's partial sums cannot
// exceed S, so if S is below an entry's need (see underflow.cuh), the engine would reject the tile.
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

// Whether the sum of |a|*|b| over two rows of `words` times 8 parts is below `need`.
TSR_DEVICE bool falls_short(Packed<__half, 8> const* a, Packed<__half, 8> const* b, int words,
                            float need) {
  int const lane = threadIdx.x % 32;
  float own = 0;
#pragma unroll 1
  for (int first = 0; first < words; first += 64) {
    // Two words hold 16 high parts, and the next two their low parts.
    if (int const at = first + lane / 2 * 4 + lane % 2; at < words) {
      auto const x = a[at], y = b[at];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        own += fabsf(__half2float(x.values[i]) * __half2float(y.values[i]));
    }
    if (__any_sync(kWholeWarp, own >= need)) return false;
  }
  // The low parts add at most 2^-9 to S. The second term covers the roundings of `own`.
  float const margin = 1.01f + words * 0x1p-26f;
  return warp_sum(own) * margin < need;
}

// Sets `needs_fallback` if one of those entries must fail. Inlined, it would lie before the loading
// warp's code, which slows small products by about a microsecond.
inline __device__ __noinline__ void search(SplitParams const& params, Tile tile, TileNeeds& needs) {
  struct Panel {
    RowProfile const* profiles;
    Packed<__half, 8> const* parts;
  };
  int const words = unsigned(params.a.pitch) / 8;
  auto panel = [&](int side, Panels const& x, int number) {
    int64_t const matrix = matrix_of(params, x, tile.batch);
    return Panel{
        params.profiles[side] + (matrix * x.panels + number) * kTile,
        static_cast<Packed<__half, 8> const*>(x.data) + (matrix * x.rows + number * kTile) * words};
  };
  Panel const b = panel(1, params.b, tile.column);
  int const column = worst_below(INT_MAX, b.profiles, [&](int i) { return needs.weights[i]; });
  if (column < 0) return;
  auto const* of_b = b.parts + int64_t(unsigned(column) % kTile) * words;
  Panel const a = panel(0, params.a, tile.row);
#pragma unroll 1
  for (int tried = 0, key = INT_MAX; tried < kRows; ++tried) {
    key = worst_below(key, a.profiles, [&](int i) { return needs.rows[i].entry; });
    if (key < 0) return;
    int const row = unsigned(key) % kTile;
    if (falls_short(a.parts + int64_t(row) * words, of_b, words, widened(needs.rows[row].entry))) {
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
