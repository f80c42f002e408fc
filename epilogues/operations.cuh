// The built-in operations, for float, double and int64, named as in NumPy.
#pragma once

#include "common.cuh"
#include "sine.cuh"

namespace tsr::operations {

// clang-format off
// Integers wrap, as NumPy's do. Signed overflow would be undefined.
TSR_DEVICE int64_t add(int64_t x, int64_t y) { return uint64_t(x) + uint64_t(y); }
TSR_DEVICE int64_t subtract(int64_t x, int64_t y) { return uint64_t(x) - uint64_t(y); }
TSR_DEVICE int64_t multiply(int64_t x, int64_t y) { return uint64_t(x) * uint64_t(y); }
TSR_DEVICE int64_t negative(int64_t x) { return -uint64_t(x); }
TSR_DEVICE int64_t absolute(int64_t x) { return x < 0 ? negative(x) : x; }
TSR_DEVICE int64_t sign(int64_t x) { return (x > 0) - (x < 0); }
TSR_DEVICE int64_t maximum(int64_t x, int64_t y) { return x > y ? x : y; }
TSR_DEVICE int64_t bitwise_and(int64_t x, int64_t y) { return x & y; }
TSR_DEVICE int64_t bitwise_or(int64_t x, int64_t y) { return x | y; }
TSR_DEVICE int64_t bitwise_xor(int64_t x, int64_t y) { return x ^ y; }
TSR_DEVICE int64_t invert(int64_t x) { return ~x; }

template <class T> TSR_DEVICE T integer(T x) { return x; }
template <class T> TSR_DEVICE T add(T x, T y) { return x + y; }
template <class T> TSR_DEVICE T subtract(T x, T y) { return x - y; }
template <class T> TSR_DEVICE T multiply(T x, T y) { return x * y; }
template <class T> TSR_DEVICE T square(T x) { return multiply(x, x); }
template <class T> TSR_DEVICE T divide(T x, T y) { return x / y; }
template <class T> TSR_DEVICE T power(T x, T y) { return ::pow(x, y); }
template <class T> TSR_DEVICE T negative(T x) { return -x; }
template <class T> TSR_DEVICE T absolute(T x) { return ::fabs(x); }
template <class T> TSR_DEVICE T sign(T x) { return x > 0 ? 1 : x < 0 ? -1 : ::fabs(x); }
template <class T> TSR_DEVICE T maximum(T x, T y) { return tsr::maximum(x, y); }
template <class T> TSR_DEVICE T minimum(T x, T y) { return x < y || x != x ? x : y; }
template <class T> TSR_DEVICE T exp(T x) { return ::exp(x); }
template <class T> TSR_DEVICE T log(T x) { return ::log(x); }
template <class T> TSR_DEVICE T expm1(T x) { return ::expm1(x); }
template <class T> TSR_DEVICE T log1p(T x) { return ::log1p(x); }
template <class T> TSR_DEVICE T sin(T x) { return ::copysign(T(1), x) * sine::shifted(x, 0); }
template <class T> TSR_DEVICE T cos(T x) { return sine::shifted(x, 1); }
template <class T> TSR_DEVICE T erf(T x) { return ::erf(x); }
template <class T> TSR_DEVICE T sqrt(T x) { return ::sqrt(x); }
template <class T> TSR_DEVICE T tanh(T x) { return ::tanh(x); }
template <class T> TSR_DEVICE T sigmoid(T x) { return 1 / (1 + ::exp(-x)); }
// A mask is 0 or 1.
template <class T> TSR_DEVICE T less(T x, T y) { return x < y; }
template <class T> TSR_DEVICE T less_equal(T x, T y) { return x <= y; }
template <class T> TSR_DEVICE T greater(T x, T y) { return x > y; }
template <class T> TSR_DEVICE T greater_equal(T x, T y) { return x >= y; }
template <class T> TSR_DEVICE T equal(T x, T y) { return x == y; }
template <class T> TSR_DEVICE T not_equal(T x, T y) { return x != y; }
template <class T> TSR_DEVICE T logical_and(T x, T y) { return (x != 0) & (y != 0); }
template <class T> TSR_DEVICE T logical_or(T x, T y) { return (x != 0) | (y != 0); }
template <class T> TSR_DEVICE T logical_xor(T x, T y) { return (x != 0) ^ (y != 0); }
template <class T> TSR_DEVICE T logical_not(T x) { return x == 0; }
template <class M, class T> TSR_DEVICE T where(M mask, T x, T y) { return mask != 0 ? x : y; }
// Pairs of columns, for values too wide to pass through the node Odd. The whole warp runs a chain.
template <class T> TSR_DEVICE T even(T x) { return x; }
template <class T> TSR_DEVICE T odd(T x) { return shuffle_xor(x, 1); }
// clang-format on

TSR_DEVICE float minimum(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// The fences keep a strip's sigmoids from being interleaved, which would spill registers.
TSR_DEVICE double sigmoid(double x) {
  asm volatile("" : "+d"(x));
  double y = sigmoid<double>(x);
  asm volatile("" : "+d"(y));
  return y;
}

// gelu(x) = max(x, 0) - |x| * Phi(-|x|), which does not cancel for negative x.
TSR_DEVICE double gelu(double x) {
  double const t = ::fmin(::fabs(x), 40.);
  return maximum(x, 0.) - t * ::normcdf(-t);
}

// A least-squares fit of log2 Phi(-t) on [0, 6.5] takes a third of erff's instructions. Phi is
// within 2e-6 of itself up to t = 4, and within 5e-6 up to 5.5, past which it is below 2e-8.
TSR_DEVICE float gelu(float x) {
  constexpr float kFit[] = {-1.5849658e-8f, 5.2268689e-7f,  -7.3222914e-6f, 5.4939748e-5f,
                            -2.0438351e-4f, -1.5939171e-4f, 7.1472260e-3f,  -5.2582070e-2f,
                            -0.45917189f,   -1.1511106f,    -0.99999988f};
  float const t = fminf(fabsf(x), 14);
  float tail = kFit[0];
#pragma unroll
  for (int i = 1; i < 11; ++i) tail = fmaf(tail, t, kFit[i]);
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(tail));
  return fmaf(-t, tail, maximum(x, 0.f));
}

}  // namespace tsr::operations
