// The real element types, as float32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfloat>

#include "common.cuh"

namespace tsr {

// Exact for the narrow types.
template <class T>
TSR_DEVICE float as_float32(T x) {
  return float(x);
}

// NaN or inf sends a value that FP32 cannot hold to FP64.
TSR_DEVICE float as_float32(double x) { return x != 0 && fabs(x) < FLT_MIN ? nanf("") : float(x); }

// Calls `act` with a value of the type that has this code.
template <class Act>
TSR_DEVICE void with_real_type(int dtype, Act&& act) {
  switch (dtype) {
    case kFloat32:
      return act(float());
    case kFloat64:
      return act(double());
    case kFloat16:
      return act(__half());
    case kBfloat16:
      return act(__nv_bfloat16());
    case kFloat8E4m3fn:
      return act(__nv_fp8_e4m3());
    case kFloat8E5m2:
      return act(__nv_fp8_e5m2());
    default:
      return act(int8_t());
  }
}

}  // namespace tsr
