// The built-in operations, for float and double, under the names of their NumPy twins.
#pragma once

#include "common.cuh"

namespace tsr::operations {

// clang-format off
template <class T> TSR_DEVICE T add(T x, T y) { return x + y; }
template <class T> TSR_DEVICE T subtract(T x, T y) { return x - y; }
template <class T> TSR_DEVICE T multiply(T x, T y) { return x * y; }
template <class T> TSR_DEVICE T divide(T x, T y) { return x / y; }
template <class T> TSR_DEVICE T power(T x, T y) { return ::pow(x, y); }
template <class T> TSR_DEVICE T negative(T x) { return -x; }
template <class T> TSR_DEVICE T absolute(T x) { return ::fabs(x); }
template <class T> TSR_DEVICE T maximum(T x, T y) { return tsr::maximum(x, y); }
template <class T> TSR_DEVICE T minimum(T x, T y) { return -tsr::maximum(-x, -y); }
template <class T> TSR_DEVICE T exp(T x) { return ::exp(x); }
template <class T> TSR_DEVICE T log(T x) { return ::log(x); }
template <class T> TSR_DEVICE T sqrt(T x) { return ::sqrt(x); }
template <class T> TSR_DEVICE T tanh(T x) { return ::tanh(x); }
template <class T> TSR_DEVICE T sigmoid(T x) { return 1 / (1 + ::exp(-x)); }
template <class T> TSR_DEVICE T gelu(T x) { return T(0.5) * x * (1 + ::erf(x * T(0.70710678118654752))); }
// clang-format on

}  // namespace tsr::operations
