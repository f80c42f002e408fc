// Computes S = |A|*|B| for one entry, where the split engine's partial sums cannot settle its
// underflow check. It reads only the high parts. Leaving out the low parts changes S by at most
// 2^-9 of itself, apart from any loss to underflow.
#pragma once

#include "underflow.cuh"

namespace tsr {

// Where a tile's parts begin, in rows from the start of either operand's.
struct TileParts {
  int64_t a, b;
};

// Run by one warp, with `Loads` loads of each operand in flight in each lane. The row and the
// column are within the tile. Each lane rounds down. The warp stops once its sum reaches `enough`.
template <int Loads>
TSR_DEVICE float size_of_entry(SplitParams const& params, TileParts parts, int row, int column,
                               float enough) {
  // A word is 16 bytes. Two words hold 16 high parts, and the next two their low parts.
  int const words = unsigned(params.a.pitch) / 8, lane = own_lane();
  int const first = lane / 2u * 4 + lane % 2u;
  auto const* a = static_cast<uint4 const*>(params.a.data) + (parts.a + row) * words + first;
  auto const* b = static_cast<uint4 const*>(params.b.data) + (parts.b + column) * words + first;
  float own = 0, found = 0;
#pragma unroll 1
  for (int left = words; left > 0 && __any_sync(kWholeWarp, found < enough); left -= 64 * Loads) {
    uint4 x[Loads] = {}, y[Loads] = {};
#pragma unroll
    for (int i = 0; i < Loads; ++i, a += 64, b += 64) {
      if (64 * i + first < left) x[i] = __ldcg(a), y[i] = __ldcg(b);
    }
#pragma unroll
    for (int i = 0; i < 4 * Loads; ++i) {
      float2 const u = __half22float2(reinterpret_cast<__half2 const*>(x)[i]);
      float2 const v = __half22float2(reinterpret_cast<__half2 const*>(y)[i]);
      own = __fmaf_rd(fabsf(u.x), fabsf(v.x), __fmaf_rd(fabsf(u.y), fabsf(v.y), own));
    }
    found = warp_sum(own);
  }
  return found;
}

}  // namespace tsr
