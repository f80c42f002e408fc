// Scales each row of Q, K, V and dO, and splits it into parts. A block takes one tile at a time.
//
// The FP16 build also checks the range within the rows. A head fails if a row or a column of any
// tile has too many values that two parts cannot hold. The BF16 build then splits those heads
// again.
#pragma once

#include "tiles.cuh"

namespace tsr::attention {

constexpr int kLanesInRow = kWidth / 8;  // a thread has eight channels
constexpr int kRowsAtOnce = kSplitThreads / kLanesInRow;
constexpr int kOwnRows = kTile / kRowsAtOnce;

TSR_DEVICE void load_channels(float (&x)[8], Array const& array, Problem const& p, int head,
                              int row, int channel, int length) {
  float4 halves[2] = {};
  if (row < length && channel < array.width) {
    auto const* from = reinterpret_cast<float4 const*>(row_of(array, p, head, row) + channel);
    halves[0] = from[0], halves[1] = from[1];
  }
  memcpy(x, halves, sizeof x);
}

// Inf and NaN spoil their outputs anyway, so they must not set the scale of the other values.
TSR_DEVICE float finite_size(float x) { return fabsf(x) <= FLT_MAX ? fabsf(x) : 0; }

struct RangeCheck {
  struct Shared {
    unsigned largest[kWidth];     // per column, as bits
    unsigned counts[kWidth / 4];  // a byte per column: its values that are not small
    unsigned smalls[kWidth / 4];  // and those that are, but are not zero
    unsigned rows, top;           // those that are not zero, and the largest value's bits
  };
  float largest[8] = {};
  unsigned counts[2] = {}, smalls[2] = {}, rows = 0;
  bool fails = false;

  static TSR_DEVICE unsigned add(unsigned x, unsigned y) { return x + y; }

  TSR_DEVICE void see(float const (&x)[8], float row_largest, int width) {
    unsigned kept = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float const size = finite_size(x[i]);
      unsigned const is_kept = size > row_largest * float(kSmall);
      largest[i] = fmaxf(largest[i], size), counts[i / 4] += is_kept << i % 4 * 8, kept += is_kept;
      smalls[i / 4] += unsigned(size > 0 && !is_kept) << i % 4 * 8;
    }
    kept = over_lanes<1, kLanesInRow>(kept, add);
    rows += row_largest > 0, fails |= row_largest > 0 && kept * kLeastShare < width;
  }

  // The whole block calls this. It returns the tile's largest value.
  TSR_DEVICE float conclude(Shared& shared) {
    static_assert(sizeof shared <= 4 * kSplitThreads);
    int const thread = threadIdx.x, group = thread % kLanesInRow;
    bool const leads = own_lane() < kLanesInRow;
    __syncthreads();
    if (thread < sizeof shared / 4) reinterpret_cast<unsigned*>(&shared)[thread] = 0;
    __syncthreads();
    float top = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float const own = over_lanes<kLanesInRow, 32>(largest[i], fmaxf);
      if (leads) atomicMax(&shared.largest[8 * group + i], __float_as_uint(own));
      top = fmaxf(top, own);
    }
    for (int i = 0; i < 2; ++i) {
      unsigned const own = over_lanes<kLanesInRow, 32>(counts[i], add);
      if (leads) atomicAdd(&shared.counts[2 * group + i], own);
      if (smalls[i]) atomicAdd(&shared.smalls[2 * group + i], smalls[i]);
    }
    rows = over_lanes<kLanesInRow, 32>(rows, add), top = warp_max(top);
    if (own_lane() == 0)
      atomicAdd(&shared.rows, rows), atomicMax(&shared.top, __float_as_uint(top));
    __syncthreads();
    top = __uint_as_float(shared.top);
    if (thread < kWidth && shared.largest[thread]) {
      auto own = [&](unsigned const* bytes) { return bytes[thread / 4] >> thread % 4 * 8 & 0xff; };
      fails |= own(shared.counts) * kLeastShare < shared.rows || own(shared.smalls) > kMostSmall;
      fails |= __uint_as_float(shared.largest[thread]) <= top * float(kSmall);
    }
    return top;
  }
};

// `operand` counts Q, K, V and dO.
TSR_DEVICE void split_tile(SplitParams const& p, int operand, int head, int tile) {
  __shared__ RangeCheck::Shared shared;
  bool const is_gradient = operand == 3;
  Side const& side = p.sides[operand == 1 || operand == 2];
  Array const& source = p.sources[operand];
  int const first = threadIdx.x / kLanesInRow, group = threadIdx.x % kLanesInRow;
  uint8_t* const to = parts_of(side, operand / 2, head, tile) + group / 8 * kChunkBytes;
  Rows& rows = rows_of(side, head, tile);

  float values[kOwnRows][8];
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    int const row = tile * kTile + first + i * kRowsAtOnce;
    load_channels(values[i], source, p, head, row, 8 * group, side.length);
  }
  RangeCheck check;
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    int const row = first + i * kRowsAtOnce, place = tile * kTile + row;
    float const(&x)[8] = values[i];
    float largest = 0;
#pragma unroll
    for (float value : x) largest = fmaxf(largest, finite_size(value));
    largest = over_lanes<1, kLanesInRow>(largest, fmaxf);
    float const unit = unit_of(largest), lift = lift_of(unit);
    unsigned parts[kParts][4];
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      split_pair(x[2 * word] * lift, x[2 * word + 1] * lift, parts, word);
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      *reinterpret_cast<uint4*>(to + part * kPartBytes + row * 128 + (group ^ row) % 8 * 16) = {
          parts[part][0], parts[part][1], parts[part][2], parts[part][3]};
    }
    if (kParts == 3) continue;  // the rest is already there
    check.see(x, largest, source.width);
    if (group == 0) rows.units[operand / 2][row] = unit;
    if (is_gradient) {
      float out[8], delta = 0;
      load_channels(out, p.out, p, head, place, 8 * group, side.length);
#pragma unroll
      for (int j = 0; j < 8; ++j) delta += x[j] * out[j];
      delta = sum_over_lanes<1, kLanesInRow>(delta);
      if (group == 0) {
        float const log_sum = place < side.length ? *row_of(p.log_sums, p, head, place) : 0;
        rows.log_sums[row] = log_sum == -INFINITY ? 0 : log_sum, rows.deltas[row] = delta;
        rows.dominant_slopes[row] = NAN;
      }
    }
  }
  if (kParts == 3) return;
  float const top = check.conclude(shared);
  Range& range = p.ranges[head];
  if (check.fails) range.is_wide = true;
  if (threadIdx.x == 0 && operand < 2) {
    atomicMax(reinterpret_cast<unsigned*>(range.largest + operand), __float_as_uint(top));
  }
}

// The grid's y is the operand.
TSR_DEVICE void split(SplitParams const& p) {
  begin_kernel();
  if (!has_work(p)) return;
  int const operand = blockIdx.y, tiles = p.sides[operand == 1 || operand == 2].tiles;
  for (int item = blockIdx.x; item < p.heads * tiles; item += gridDim.x) {
    if (kParts == 2 || is_own(p, item / tiles)) split_tile(p, operand, item / tiles, item % tiles);
  }
}

}  // namespace tsr::attention
