// How attention's operands lie in the workspace, and which heads need BF16.
#pragma once

#include "common.cuh"
#include "scales.cuh"
#include "value_parts.cuh"

namespace tsr::attention {

// kTile rows of one operand, as [part][64 channels][row][128 bytes] with the 128-byte swizzle. That
// is how wgmma reads them, whether it sums over the channels or over the rows.
constexpr int kChunkBytes = kTile * 128;
constexpr int kPartBytes = kWidth / 64 * kChunkBytes;
constexpr int kTileBytes = kParts * kPartBytes;

// What goes with a tile's rows. Keys have only the units.
struct Rows {
  float units[2][kTile];  // of Q and dO, or of K and V
  float log_sums[kTile];
  float deltas[kTile];           // the sum of dO * O over the channels
  float dominant_slopes[kTile];  // the dominant key's dS, or NaN if there is none
};
static_assert(sizeof(Rows) == kRowsBytes);

TSR_DEVICE int64_t tile_number(Side const& side, int head, int tile) {
  return int64_t(head) * side.tiles + tile;
}

// Every tile has room for three parts.
TSR_DEVICE uint8_t* parts_of(Side const& side, int operand, int head, int tile) {
  return side.parts[operand] + tile_number(side, head, tile) * (3 * kPartBytes);
}

TSR_DEVICE Rows& rows_of(Side const& side, int head, int tile) {
  return static_cast<Rows*>(side.rows)[tile_number(side, head, tile)];
}

TSR_DEVICE float* row_of(Array const& x, Problem const& p, int head, int row) {
  return x.data + head / p.heads_in_batch * x.batch_stride +
         head % p.heads_in_batch * x.head_stride + row * x.row_stride;
}

// Whether a head is this build's to compute: FP16's range is enough for it, or it is not.
TSR_DEVICE bool is_own(Problem const& p, int head) {
  Range const range = p.ranges[head];
  bool const is_wide =
      range.is_wide || range.largest[0] * range.largest[1] * fabsf(p.scale) > float(kLargestLogit);
  return is_wide == (kParts == 3);
}

// The BF16 build's kernels nearly always have no work. The whole block calls this.
TSR_DEVICE bool has_work(Problem const& p) {
  if (kParts == 2) return true;
  bool found = false;
  for (int head = threadIdx.x; head < p.heads; head += blockDim.x) found |= is_own(p, head);
  return __syncthreads_or(found);
}

// Combines over the lanes whose numbers differ only in the bits from `First` up to below `End`.
template <int First, int End, class T, class Combine>
TSR_DEVICE T over_lanes(T x, Combine combine) {
#pragma unroll
  for (int lanes = First; lanes < End; lanes *= 2) x = combine(x, shuffle_xor(x, lanes));
  return x;
}

// The power of two at or below a magnitude.
TSR_DEVICE float unit_of(float magnitude) {
  float const bounded = fminf(fmaxf(magnitude, float(kLeastUnit)), FLT_MAX);
  return __int_as_float(__float_as_int(bounded) & 0x7f800000);
}

// What takes a row with that unit to its parts' scale, and what undoes that for two such rows.
TSR_DEVICE float lift_of(float unit) { return power_of_two(kLift - exponent_of(unit)); }
constexpr float kUnlift = 1.0f / (1 << 2 * kLift);

// Fills in the word `word` of each part, from the highest to the lowest.
TSR_DEVICE void split_pair(float x, float y, unsigned (&parts)[kParts][4], int word) {
  if constexpr (kParts == 2) {
    split_fp16({x, y}, parts[0][word], parts[1][word]);
  } else {
    split_bf16(x, y, parts, word);
  }
}

}  // namespace tsr::attention
