// sin and cos of any float or double. CUDA's own reduce a large angle in an array on the stack.
#pragma once

#include "common.cuh"

namespace tsr::sine {

// The angle is quadrant * pi/2 + rest, up to whole turns, and |rest| is about pi/4 at most.
template <class T>
struct Reduced {
  int quadrant;
  T rest;
};

// Cody and Waite's reduction, by pi/2 in three parts. Adding kRounder rounds to an integer, and
// leaves that in the low bits.
TSR_DEVICE Reduced<float> reduce_small(float x) {
  constexpr float kRounder = 0x1.8p23f, kParts[] = {1.5707964f, -4.371139e-08f, -1.7151245e-15f};
  float const sum = fmaf(x, 0.63661977f, kRounder), n = kRounder - sum;
  return {__float_as_int(sum), fmaf(n, kParts[2], fmaf(n, kParts[1], fmaf(n, kParts[0], x)))};
}

TSR_DEVICE Reduced<double> reduce_small(double x) {
  constexpr double kRounder = 0x1.8p52;
  constexpr double kParts[] = {1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33};
  double const sum = fma(x, 0.6366197723675814, kRounder), n = kRounder - sum;
  return {__double2loint(sum), fma(n, kParts[2], fma(n, kParts[1], fma(n, kParts[0], x)))};
}

// The bits of 1/(2 pi), from 64 places before the point.
static __device__ uint64_t const kTurnsPerRadian[] = {
    0x0000000000000000, 0x28be60db9391054a, 0x7f09d5f47d4d3770, 0x36d8a5664f10e410,
    0x7f9458eaf7aef158, 0x6dc91b8e909374b8, 0x01924bba82746487, 0x3f877ac72c4a69cf,
    0xba208d7d4baed121, 0x3a671c09ad17df90, 0x4e64758e60d4ce7d, 0x272117e2ef7e4a0e,
    0xc7fe25fff7816603, 0xfbcbc462d6829b47, 0xdb4d9fb3c9f2c26d, 0xd3d18fd9a797fa8b,
    0x5d49eeb1faf97c5e, 0xcf41ce7de294a4ba, 0x9afed7ec47e35742, 0x1580cc11bf1edaea};

// Payne and Hanek's reduction. With x = mantissa * 2^e, the first e bits of 1/(2 pi) make only
// whole turns. The next 192 suffice, since no double is within 2^-62 of a multiple of pi/2.
template <class T>
TSR_DEVICE Reduced<T> reduce_large(T x) {
  using Wide = unsigned __int128;
  uint64_t const bits = __double_as_longlong(x), mantissa = bits << 12 >> 12 | 1ull << 52;
  unsigned const first = unsigned(bits >> 52) - 1075 + 64, shift = first % 64;
  auto term = [&](int i) {
    uint64_t const* words = kTurnsPerRadian + first / 64 + i;
    return Wide(mantissa) * (words[0] << shift | words[1] >> 1 >> (63 - shift));
  };
  Wide turns = sizeof(T) == 8 ? term(2) >> 64 : 0;  // a fraction of 128 bits
  turns += term(1);
  turns += term(0) << 64;
  uint64_t const high = turns >> 62, low = uint64_t(turns) << 2;  // a fraction of a quadrant
  // As signed numbers they count from the nearest quadrant, and their sum does not cancel.
  double const rest = fma(double(int64_t(low)), 0x1p-64, double(int64_t(high + (low >> 63))));
  return {int(turns >> 126) + int(high >> 63), T(rest * (0x1p-64 * 1.5707963267948966))};
}

// The Taylor coefficient of x^n, in the sine if n is odd and in the cosine if it is even.
constexpr double taylor(int n) { return n < 2 ? 1 : -taylor(n - 2) / (n * (n - 1)); }

// The terms of either series from x^N on, divided by x^N.
template <int N, class T>
TSR_DEVICE T series(T square, bool is_cosine) {
  constexpr T kOfCosine = taylor(N), kOfSine = taylor(N + 1);
  T const own = is_cosine ? kOfCosine : kOfSine;
  if constexpr (N == (sizeof(T) == 8 ? 16 : 8)) {
    return own;
  } else {
    return fma(series<N + 2>(square, is_cosine), square, own);
  }
}

// sin(|x| + quadrants * pi/2)
template <class T>
TSR_DEVICE T shifted(T x, int quadrants) {
  x = fabs(x);
  Reduced<T> angle = reduce_small(x);  // which makes NaN of inf
  if (__builtin_expect(x > T(0x1p17) && x < T(INFINITY), false)) angle = reduce_large(x);
  quadrants += angle.quadrant;
  bool const is_cosine = quadrants & 1;
  T const square = angle.rest * angle.rest, first = is_cosine ? 1 : angle.rest;
  T const y = fma(series<2>(square, is_cosine), first * square, first);
  return quadrants & 2 ? -y : y;
}

}  // namespace tsr::sine
