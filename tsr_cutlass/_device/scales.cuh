// Row scales. A scale is a power of four, kept as its square root (see bound.py).
#pragma once

#include <cfloat>

#include "common.cuh"

namespace tsr {

TSR_DEVICE float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

TSR_DEVICE double wide_power_of_two(int exponent) {
  return __hiloint2double((exponent + 1023) << 20, 0);
}

TSR_DEVICE int exponent_of(float root) { return (__float_as_int(root) >> 23) - 127; }

// Exact, since a root is a power of two. A zero row stays zero.
TSR_DEVICE float inverse_root(float root) { return root ? power_of_two(-exponent_of(root)) : 0; }

// The root of the scale that brings `magnitude` into [2^(exponent - 2), 2^exponent).
TSR_DEVICE float root_for(float magnitude, int exponent) {
  bool const subnormal = magnitude < FLT_MIN;
  int const own = exponent_of(subnormal ? magnitude * 0x1p24f : fminf(magnitude, FLT_MAX)) +
                  (subnormal ? -23 : 1);
  return magnitude == 0 ? 0 : power_of_two((own - exponent + 1) >> 1);
}

template <class Sampled>
TSR_DEVICE float guess_of(Sampled row) {
  return __int_as_float(row.guess << 23);
}

TSR_DEVICE bool fits(float top, float root) {
  float const inverse = inverse_root(root);
  return root ? top * inverse * inverse <= float(kHalfMax) : top == 0;
}

// The root that a row is cast with: the guess, unless its true maximum would overflow.
TSR_DEVICE float own_root(float top, float guess) {
  return fits(top, guess) ? guess : root_for(top, kScaledExponent);
}

// The depth that each bit of a survey's `occupied` stands for.
TSR_DEVICE int stretch_of(int k) { return blocks_of(blocks_of(k, 64), 32) * 64; }

// A row's scale in units of its panel's largest.
TSR_DEVICE float weight_of(float root, float unit) {
  float const ratio = root * inverse_root(unit);
  return ratio * ratio;
}

// A tile's entries are multiplied by two to this power before they are squared. That puts the
// largest possible product near 1, which leaves room above for C and below for cancellation.
TSR_DEVICE int norm_exponent(double alpha, float unit_a, float unit_b, bool wide) {
  int const biased = __double2hiint(alpha) >> 20 & 0x7ff, limit = wide ? 1022 : 126;
  int const of_units = 2 * (kScaledExponent + exponent_of(unit_a) + exponent_of(unit_b));
  return max(-limit, min((biased ? 1023 - biased : 0) - of_units, limit));
}

}  // namespace tsr
