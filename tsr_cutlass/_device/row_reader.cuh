// Reads an operand's rows into registers as float32, from any real type, and along or across K.
#pragma once

#include <type_traits>

#include "element_types.cuh"
#include "value_parts.cuh"

namespace tsr::reading {

constexpr int kRows = 4, kRun = 8;  // a thread takes this many rows, by this much of K

// The build for float32 operands has no code for the other types.
template <class Act>
TSR_DEVICE void with_type_of(Matrix const& x, Act&& act) {
  if constexpr (kAnyType) {
    with_real_type(x.dtype, act);
  } else {
    act(float());
  }
}

// The raw words of loads that are in flight. Nothing uses them until `unpack`, so no load stalls.
struct Fetched {
  unsigned words[kRows * kRun];
  bool by_columns;  // or else by rows
};

// A double is narrowed as it arrives, so that it takes one register.
template <class T>
using Waiting = std::conditional_t<std::is_same_v<T, double>, float, T>;

// Walks kRows rows along K, a run at a time. Entries outside the matrix read as zero.
class RowReader {
 public:
  // The first row starts at the offset `origin`, and `rows` from it on lie in the matrix.
  TSR_DEVICE RowReader(Matrix const& source, int64_t origin, int rows, int k)
      : source(source), rows(rows) {
    int size;
    with_type_of(source, [&](auto type) { size = sizeof type; });
    down = source.row_stride * size, across = source.column_stride * size;
    next = static_cast<char const*>(source.data) + origin * size + k * across;
    along_k = is_along_k(source);
    unsigned const alignment = min((along_k ? kRun : kRows) * size, 16);
    unsigned const offsets = reinterpret_cast<uintptr_t>(next) | (along_k ? down : across);
    in_packs = rows >= kRows && (offsets & (alignment - 1)) == 0;
  }

  // The asm acts as `opaque` does. Without it the compiler keeps an address for each load.
  TSR_DEVICE void advance(int depth) {
    next += depth * across;
    asm volatile("" : "+l"(next), "+l"(down), "+l"(across));
    __builtin_assume(__isGlobal(next));
  }

  // `left` is what remains of K from here on.
  TSR_DEVICE void fetch(Fetched& to, int left) const {
    if (!kAnyType || source.dtype == kFloat32) return fetch_as<float>(to, left);
    if constexpr (kAnyType) {
      if (source.dtype == kFloat64) return fetch_as<double>(to, left);
      if (source.dtype == kFloat16 || source.dtype == kBfloat16)
        return fetch_as<uint16_t>(to, left);
      fetch_as<uint8_t>(to, left);
    }
  }

  TSR_DEVICE void unpack(Fetched const& from, float (&x)[kRows][kRun]) const {
    with_type_of(source, [&](auto type) {
      Waiting<decltype(type)> values[kRows * kRun];
      memcpy(values, from.words, sizeof values);
      if (from.by_columns) {
#pragma unroll
        for (int j = 0; j < kRows * kRun; ++j) x[j % kRows][j / kRows] = as_float32(values[j]);
        keep_branch();
      } else {
#pragma unroll
        for (int j = 0; j < kRows * kRun; ++j) x[j / kRun][j % kRun] = as_float32(values[j]);
      }
    });
  }

 private:
  // Moves cost half as much as the selections that would replace them.
  static TSR_DEVICE void keep_branch() { asm volatile(""); }

  template <class T>
  static TSR_DEVICE Waiting<T> waiting(T x) {
    if constexpr (std::is_same_v<T, double>) return as_float32(x);
    return x;
  }

  template <class T, int Length>
  TSR_DEVICE void fetch_packs(Fetched& to, int64_t apart) const {
    char const* from = next;
#pragma unroll
    for (int j = 0; j < kRows * kRun; j += Length, from += apart) {
      if constexpr (std::is_same_v<T, double>) {
        auto const pack = *reinterpret_cast<Packed<T, Length> const*>(from);
#pragma unroll
        for (int i = 0; i < Length; ++i)
          to.words[j + i] = __float_as_uint(as_float32(pack.values[i]));
      } else {
        constexpr int kWords = Length * sizeof(T) / 4;
        auto const pack = *reinterpret_cast<Packed<unsigned, kWords> const*>(from);
#pragma unroll
        for (int i = 0; i < kWords; ++i) to.words[j / Length * kWords + i] = pack.values[i];
      }
    }
  }

  template <class T>
  TSR_DEVICE void fetch_as(Fetched& to, int left) const {
    bool const packed = in_packs && left >= kRun;
    to.by_columns = packed && !along_k;
    if (packed) return along_k ? fetch_packs<T, kRun>(to, down) : fetch_packs<T, kRows>(to, across);
    Waiting<T> values[kRows * kRun];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      char const* from = next + r * down;
      int const length = r < rows ? left : 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i, from += across)
        values[r * kRun + i] = waiting(i < length ? *reinterpret_cast<T const*>(from) : T());
    }
    memcpy(to.words, values, sizeof values);
  }

  Matrix const& source;
  char const* next;
  int64_t down, across;  // in bytes
  int rows;
  bool along_k, in_packs;
};

// In floating point, where a test and its sum are one instruction each.
template <class Test>
TSR_DEVICE unsigned count(float const (&x)[kRun], Test test) {
  constexpr float kIntegers = 0x1p23f;  // from here on, the fraction's bits count ones
  float total = kIntegers;
#pragma unroll
  for (float value : x) total += test(value) ? 1.f : 0.f;
  return __float_as_uint(total) - __float_as_uint(kIntegers);
}

}  // namespace tsr::reading
