// The statistics of one (panel, k) in eight bytes, since reading them bounds the speed of scoring.
#pragma once

#include "gemm.cuh"

namespace tsr {

constexpr unsigned kNoKey = ~0u;  // of a row that has no dither

// As a float4: X, V and W. They are upper bounds, so they round up. NaN becomes inf.
TSR_DEVICE uint2 pack_stats(float4 stats) {
  auto bits = [](float x) { return min(__float_as_uint(x), 0x7f800000u); };
  return {bits(stats.x), (bits(stats.y) + 0xffff & ~0xffffu) | (bits(stats.z) + 0xffff) >> 16};
}

TSR_DEVICE float4 unpack_stats(uint2 words) {
  return {__uint_as_float(words.x), __uint_as_float(words.y & ~0xffffu),
          __uint_as_float(words.y << 16)};
}

// Statistics are read in aligned pairs, so an odd K has one more, which is zero.
TSR_DEVICE int stats_pitch(int k) { return k + k % 2; }

TSR_DEVICE uint2* stats_of(Operand const& x, int panel, int k) {
  return x.stats + int64_t(panel) * stats_pitch(k);
}

// With fused conversion the first pass reads the operand in place, so it has no statistics.
TSR_DEVICE bool is_fused(Operand const& x) { return !x.stats; }

// Per tile, sums over k of products of its two panels' statistics, in the panels' units.
enum Sum {
  kVariance,
  kRowPeak,
  kColumnPeak,
  kSize,
  kSquares,
  kLost,
  kRowSquares,
  kColumnSquares,
  kSums,
  // With fused conversion these hold the tile's norms, since no score then needs the panels'.
  kResultSquares = kRowSquares,
  kCheckpointSquares = kColumnSquares
};

// One part of a tile's sums: a chunk of K, or with fused conversion a strip of rows.
struct alignas(16) Chunk {
  float sums[kSums];
};
static_assert(sizeof(*Operand::stats) == kStatsBytes && sizeof(Chunk) == kSumsBytes);

// `skip_pass` points to the pilots' verdict, or is null.
TSR_DEVICE bool skips_first_pass(int const* skip_pass) { return skip_pass && *skip_pass; }

}  // namespace tsr
