// One step of an FP64 engine's operand: how it lies in shared memory, and how it gets there.
#pragma once

#include "raw.cuh"

namespace tsr::fp64 {

constexpr int kDepth = 16, kSquare = kDepth * kDepth;

// A stage is a stack of 16 x 16 squares, whose lines run as the source's do. This is an entry's
// place in its square, swizzled so that no fragment has a bank conflict. It is linear under XOR.
template <class T>
TSR_DEVICE int place_of(int line, int along) {
  int const swizzle = sizeof(T) == 8 ? line % 4 * 4 : (line & 2) * 4 + (line & 4);
  return line * kDepth + (along ^ swizzle);
}

// In bytes.
template <class T>
TSR_DEVICE int offset_in_square(Matrix const& x, int row, int k) {
  return sizeof(T) * (is_along_k(x) ? place_of<T>(row, k) : place_of<T>(k, row));
}

// Copies runs of 16 bytes, which bypass L1, where the operand's lines are aligned. Otherwise it
// copies single elements. The host copies an operand unless one of its strides is 1.
template <class T, int Side>
struct Fetcher {
  static constexpr int kRun = 16 / sizeof(T);

  T const* next;
  int offset, rows_left, depth_left;
  bool aligned;

  TSR_DEVICE Fetcher(RawParams const& params, Matrix const& x, int batch, int first_row, int rows,
                     Slice slice) {
    bool const along_k = is_along_k(x);
    next = address<T const>(x, params.batch, batch, first_row, slice.begin);
    aligned = reinterpret_cast<uintptr_t>(next) % 16 == 0 &&
              (along_k ? x.row_stride : x.column_stride) % kRun == 0;
    unsigned const first = opaque(threadIdx.x) * (aligned ? kRun : 1);
    int const square = first / kSquare, line = first / kDepth % kDepth, along = first % kDepth;
    int const row = square * kDepth + (along_k ? line : along), k = along_k ? along : line;
    next += row * x.row_stride + k * x.column_stride;
    offset = sizeof(T) * (square * kSquare + place_of<T>(line, along));
    rows_left = rows - first_row - row, depth_left = slice.end - slice.begin - k;
  }

  // Entries outside the matrix or the slice become zero.
  TSR_DEVICE void fetch(Matrix const& x, unsigned stage) {
    if (aligned && depth_left >= kRun && rows_left >= Side - kRun * kDepth + kRun) {
      copy<kRun, true>(x, stage + offset);
    } else {
      aligned ? copy<kRun, false>(x, stage + offset) : copy<1, false>(x, stage + offset);
    }
    next += kDepth * x.column_stride, depth_left -= kDepth;
  }

 private:
  template <int Run, bool Inside>
  TSR_DEVICE void copy(Matrix const& x, unsigned to) const {
    static_assert(kUtilityThreads == kSquare, "the block copies `Run` squares at a time");
    int const rows = depth_left > 0 ? rows_left : 0;
    T const* from = next;
#pragma unroll(Inside ? Side : 2)
    for (int row = 0; row < Side; row += Run * kDepth) {
      int const left = is_along_k(x) ? depth_left : rows - row;
      int const length = Inside ? Run : row < rows ? min(Run, left) : 0;
      cp_async_partial<Run * sizeof(T)>(to, from, length * int(sizeof(T)));
      from += Run * kDepth * x.row_stride, to += Run * kSquare * sizeof(T);
    }
  }
};

}  // namespace tsr::fp64
