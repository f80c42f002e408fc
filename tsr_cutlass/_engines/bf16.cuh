// The BF16 engine: each value as three BF16 parts, and six products. It has FP32's range, so it
// needs no scales and no cast. bf16_sm90.cuh and bf16_sm80.cuh each add a loop over K.
#pragma once

#include "fp32_small.cuh"
#include "in_place.cuh"

namespace tsr::bf16 {

using namespace in_place;

enum { kHigh, kMiddle, kLow, kParts };
using Fragments = unsigned[kParts][4];
using Sums = float[kSums];

// Calls multiply(of A, of B) for all but high times high. The smallest come first, since each
// addition to a larger sum truncates.
template <class Multiply>
TSR_DEVICE void for_small_products(Multiply multiply) {
  multiply(kHigh, kLow), multiply(kLow, kHigh), multiply(kMiddle, kMiddle);
  multiply(kHigh, kMiddle), multiply(kMiddle, kHigh);
}

struct Splitter {
  float largest = 0;  // finite magnitude seen

  TSR_DEVICE bool is_unsafe() const { return largest >= float(kSafe); }

  // Values are raised first, so that even a subnormal's parts are exact, and its high part normal.
  static TSR_DEVICE void split(float const (&values)[8], Fragments& parts) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float x = values[2 * i] * float(kLift), y = values[2 * i + 1] * float(kLift);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        unsigned const pair = parts[part][i] = to_bf16(x, y);
        x -= __uint_as_float(pair << 16), y -= __uint_as_float(pair & 0xffff0000);
      }
    }
  }

  TSR_DEVICE void operator()(float (&values)[8], Fragments& parts) {
    constexpr float kLimit = 0x1p127 / kLift;
    split(values, parts);
    auto pair = [&](int i) { return maximum(fabsf(values[i]), fabsf(values[i + 1])); };
    float const top = maximum(maximum(pair(0), pair(2)), maximum(pair(4), pair(6)));
    if (__builtin_expect(top < kLimit, true)) {
      largest = fmaxf(largest, top);
      return;
    }
    // An inf goes into the low part alone, under a high part of its sign. A low part meets only
    // high ones, which are zero only for a zero. So each product is inf or NaN just as in FP32.
    unsigned lows[4] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float const value = values[i];
      if (isfinite(value)) largest = fmaxf(largest, fabsf(value));
      if (fabsf(value) < kLimit) continue;
      lows[i / 2] |= __float_as_uint(value * INFINITY) >> 16 << i % 2 * 16;
      values[i] = copysignf(float(1 / kLift), value);
    }
    split(values, parts);
#pragma unroll
    for (int i = 0; i < 4; ++i) parts[kLow][i] |= lows[i];
  }
};

// Moves one of `Shares` of the inner sums into the totals, but for what that would round away.
// Unlike `promote` it works in place, which saves a set of registers. Inf and NaN stay in `inner`.
template <int Shares>
TSR_DEVICE void compensate(Sums& totals, Sums& inner, int share) {
#pragma unroll
  for (int n = 0; n < kSums / Shares; ++n) {
    int const i = share * kSums / Shares + n;
    asm volatile(
        "{ .reg .f32 moved, size; .reg .pred finite;\n"
        "add.f32 moved, %0, %1; sub.f32 moved, moved, %0; abs.f32 size, moved;\n"
        "setp.lt.f32 finite, size, 0f7F800000;\n"
        "@finite add.f32 %0, %0, moved; @finite sub.f32 %1, %1, moved; }"
        : "+f"(totals[i]), "+f"(inner[i]));
  }
}

template <class Act>
TSR_DEVICE void for_each_item(RawJob const& job, Act act) {
  for (int item = blockIdx.x; item < length_of(job, job.list) * job.slices;
       item = afresh(item + gridDim.x))
    act(item);
}

// IEEE FP32, half a tile at a time, with sums short enough to keep the engine's grade.
using Careful = SmallBlock<kTile, kTile / 2, kMmaDepth, 8>;

// Writes the item's result. If its raised values may have overflowed, it is first computed again.
TSR_DEVICE void finish(RawJob const& job, Careful::SharedStorage& shared, int item, Sums& totals,
                       Sums const& inner, bool unsafe) {
  bool finite = true;
#pragma unroll
  for (int i = 0; i < kSums; ++i) finite &= isfinite(totals[i] += inner[i]);
  auto [at, slice] = ListedItem(job, afresh(item));
  if (any_of<kThreads>(!finite) && any_of<kThreads>(unsafe)) {
#pragma unroll 1
    for (int half = 0; half < 2; ++half, at.column += kTile / 2)
      Careful::multiply(job, shared, at, slice);
    return;
  }
  int const t = afresh(threadIdx.x);
  write_block(job, at, slice, [&](auto const& writer) {
#pragma unroll
    for (int i = 0; i < kSums; i += 2) {
      constexpr double kLower = 1 / (kLift * kLift);  // in FP64, so that a subnormal rounds once
      double const pair[] = {totals[i] * kLower, totals[i + 1] * kLower};
      writer.write(row_of_sum(i, t), column_of_sum(i, t), pair);
    }
  });
}

}  // namespace tsr::bf16
