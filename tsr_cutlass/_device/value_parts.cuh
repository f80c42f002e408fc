// Rounds FP32 values to FP16 or BF16, and splits them into parts that add up to nearly the value.
// A pair shares a word as MMAs take it, with the first value in the low half.
#pragma once

#include <cuda_fp16.h>

#include "common.cuh"

namespace tsr {

TSR_DEVICE unsigned to_fp16(float first, float second) {
  __half2 const pair = __floats2half2_rn(first, second);
  return reinterpret_cast<unsigned const&>(pair);
}

TSR_DEVICE uint4 to_fp16(float const (&x)[8]) {
  return {to_fp16(x[0], x[1]), to_fp16(x[2], x[3]), to_fp16(x[4], x[5]), to_fp16(x[6], x[7])};
}

TSR_DEVICE unsigned to_bf16(float first, float second) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// The values must already be scaled into FP16's range.
TSR_DEVICE void split_fp16(float2 x, unsigned& high, unsigned& low) {
  __half2 const rounded = __float22half2_rn(x);
  low = to_fp16(x.x - __low2float(rounded), x.y - __high2float(rounded));
  high = reinterpret_cast<unsigned const&>(rounded);
}

// Fills in one word of each part, from the highest part to the lowest.
template <int Parts>
TSR_DEVICE void split_bf16(float x, float y, unsigned (&parts)[Parts][4], int word) {
#pragma unroll
  for (int part = 0; part < Parts; ++part) {
    unsigned& pair = parts[part][word];
    pair = to_bf16(x, y);
    x -= __uint_as_float(pair << 16), y -= __uint_as_float(pair & 0xffff0000);
  }
}

// Splits eight values times `factor`.
template <int Parts>
TSR_DEVICE void split_bf16(float const (&values)[8], float factor, unsigned (&parts)[Parts][4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    split_bf16(values[2 * i] * factor, values[2 * i + 1] * factor, parts, i);
}

// Twice the bits of |x|, less one. These order as magnitudes do, except that a zero comes last.
TSR_DEVICE unsigned zero_last(float x) { return 2 * __float_as_uint(x) - 1; }

}  // namespace tsr
