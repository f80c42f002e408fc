// Row scales. A scale is a power of four, stored as its square root. The root of any FP32 row's
// scale is a normal FP32 number, and x * root * root cannot overflow on the way.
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

// A row's scale, relative to the scale whose root is `unit`.
TSR_DEVICE float weight_of(float root, float unit) {
  float const ratio = root * inverse_root(unit);
  return ratio * ratio;
}

}  // namespace tsr
