// Reads queries and points where they lie, in any of their types.
#pragma once

#include "element_types.cuh"

namespace tsr::nearest {

struct Vectors {
  Matrix const& x;
  int width;
  bool is_plain;  // float32, in aligned fours

  TSR_DEVICE Vectors(Matrix const& x, int width) : x(x), width(width) {
    is_plain = x.dtype == kFloat32 && x.column_stride == 1 &&
               (width | x.row_stride | reinterpret_cast<uintptr_t>(x.data) / 4) % 4 == 0;
  }

  // Zero past the end of the row.
  TSR_DEVICE float at(int row, int column) const {
    float value = 0;
    if (column >= width) return value;
    with_real_type(x.dtype, [&](auto type) {
      auto const* data = static_cast<decltype(type) const*>(x.data);
      value = as_float32(data[row * x.row_stride + column * x.column_stride]);
    });
    return value;
  }

  TSR_DEVICE float const* row(int number) const {
    return static_cast<float const*>(x.data) + number * x.row_stride;
  }

  TSR_DEVICE Packed<float, 4> plain_four(int number, int column) const {
    return *reinterpret_cast<Packed<float, 4> const*>(row(number) + column);
  }

  // `column` is a multiple of four.
  TSR_DEVICE Packed<float, 4> four(int row, int column) const {
    Packed<float, 4> own = {};
    if (is_plain) return column < width ? plain_four(row, column) : own;
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      float const value = at(row, column + i);
      own = {own.values[1], own.values[2], own.values[3], value};
    }
    return own;
  }
};

// Eight lanes share a vector.
constexpr int kSharers = 8;

TSR_DEVICE double sum_over_sharers(double x) {
#pragma unroll
  for (int lanes = 1; lanes < kSharers; lanes *= 2) x += shuffle_xor(x, lanes);
  return x;
}

// Calls act(column, four values) on this lane's share of a row, up to `end`.
template <class Act>
TSR_DEVICE void for_fours(Vectors const& x, int row, int end, Act act) {
  constexpr int kInFlight = 4, kStep = 4 * kSharers;
  int column = threadIdx.x % kSharers * 4;
#pragma unroll 1
  for (; x.is_plain && column + (kInFlight - 1) * kStep < x.width; column += kInFlight * kStep) {
    Packed<float, 4> own[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) own[i] = x.plain_four(row, column + i * kStep);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) act(column + i * kStep, own[i]);
  }
#pragma unroll 1
  for (; column < end; column += kStep) act(column, x.four(row, column));
}

}  // namespace tsr::nearest
