// Loads FP32 operands for mma.sync straight from the user's arrays, at any alignment, along or
// across K.
//
// Eight warps take one tile, 16 rows each. cp.async brings both operands into shared memory, a
// stage at a time. Each value is then converted once into BF16 parts: A's stay in the warp's
// registers, and B's go back to shared memory.
#pragma once

#include "cp_async.cuh"
#include "gemm.cuh"
#include "value_parts.cuh"

namespace tsr::in_place {

constexpr int kThreads = 256, kSums = kTile / 2;
constexpr int kDepth = 32, kSteps = kDepth / kMmaDepth, kRuns = kDepth / 8;  // of a stage

// One operand's values. Across K, each k has a line of kPitch. Along K, see `along`.
constexpr int kPitch = kTile + 4;
using Stage = float[kDepth * kPitch];

// One part of B, as eight values of a column in each element.
using Part = uint4[kRuns][kTile];

// Where a thread's sums lie in the tile. Both kinds of MMA agree on this.
TSR_DEVICE int row_of_sum(int i, unsigned t = threadIdx.x) {
  return t / 32 * 16 + t % 32 / 4 + i % 4 / 2 * 8;
}
TSR_DEVICE int column_of_sum(int i, unsigned t = threadIdx.x) {
  return i / 4 * 8 + t % 4 * 2 + i % 2;
}

// A value's place in a stage that lies along K. Runs of four are permuted against bank conflicts,
// and the padding makes 16 rows as long as four lines across K.
TSR_DEVICE int along(unsigned row, int k) {
  return row * kDepth + row / 16 * 16 + (k ^ ((row & 3) << 3 | (row & 4)));
}

// One operand's panel, as one of the `Threads` that fetch it sees it.
template <int Threads>
struct Source {
  static constexpr int kCopies = kTile * kDepth / 4 / Threads;  // of four values, by each thread
  static constexpr int kBytesApart = sizeof(Stage) / kCopies;

  Matrix const& x;
  float const* first;  // of its copies, in the first stage
  unsigned place;      // of that copy in a stage, in bytes
  int rows_left;
  int inside;  // how many of its copies lie in the matrix, or -1 if they are misaligned or partial

  TSR_DEVICE int apart() const { return is_along_k(x) ? Threads / 8 : Threads / 32; }
  TSR_DEVICE int own_k(unsigned t) const { return is_along_k(x) ? t % 8 * 4 : t % Threads / 32; }

  TSR_DEVICE Source(Product const& call, Matrix const& x, int batch, int row, int rows, int k)
      : x(x) {
    unsigned const t = opaque(threadIdx.x), own_row = is_along_k(x) ? t % Threads / 8 : t % 32 * 4;
    first = address<float const>(x, call.batch, batch, row + own_row, k + own_k(t));
    place = 4 * (is_along_k(x) ? along(own_row, own_k(t)) : own_k(t) * kPitch + own_row);
    rows_left = rows - row - own_row;
    inside = rows_left <= 0   ? 0
             : is_along_k(x)  ? blocks_of(rows_left, Threads / 8)
             : rows_left >= 4 ? kCopies
                              : -1;
    if (reinterpret_cast<uintptr_t>(first) % 16 || pitch_of(x) % 4) inside = -1;
  }

  // Starts to copy the stage at `k`. What lies outside the matrix, or from `end` on, becomes zero.
  TSR_DEVICE void fetch(Stage& stage, int k, int end) const {
    unsigned const to = shared_address(stage) + place;
    int64_t const jump = apart() * pitch_of(x);
    float const* from = first + k * x.column_stride;
    if (__builtin_expect(inside >= 0 && k + kDepth <= end, true)) {
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy, from += jump)
        cp_async_if_less<16>(to + copy * kBytesApart, from, copy, inside);
      return;
    }
    int const depth_left = end - k - own_k(opaque(threadIdx.x));
    int const length = is_along_k(x) ? depth_left : rows_left,
              lines = is_along_k(x) ? rows_left : depth_left;
#pragma unroll 2
    for (int copy = 0; copy < kCopies; ++copy, from += jump) {
      int const count = copy * apart() < lines ? length : 0;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        cp_async_if_less<4>(to + copy * kBytesApart + 4 * i, from + i, i, count);
    }
  }
};

// One step of A as an MMA takes it: pairs along K, from the thread's two rows in turn.
TSR_DEVICE void read_fragment(Matrix const& a, Stage const& stage, int step, float (&values)[8]) {
  unsigned const row = row_of_sum(0), k = threadIdx.x % 4 * 2;
  if (is_along_k(a)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float2 const pair = *reinterpret_cast<float2 const*>(
          stage + along(row, k + step * kMmaDepth + i / 2 * 8) + i % 2 * 8 * kDepth);
      values[2 * i] = pair.x, values[2 * i + 1] = pair.y;
    }
  } else {
    float const* first = stage + (step * kMmaDepth + k) * kPitch + row;
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = first[(i / 4 * 8 + i % 2) * kPitch + i / 2 % 2 * 8];
  }
}

// One run of a column of B.
TSR_DEVICE void read_run(Matrix const& b, Stage const& stage, unsigned column, int run,
                         float (&values)[8]) {
  if (is_along_k(b)) {
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      float4 const v = *reinterpret_cast<float4 const*>(stage + along(column, 8 * run + i));
      values[i] = v.x, values[i + 1] = v.y, values[i + 2] = v.z, values[i + 3] = v.w;
    }
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = stage[(8 * run + i) * kPitch + column];
  }
}

// Converts this thread's share of B, on `Threads`. `convert(values, parts)` makes four pairs of
// each part.
template <int Threads, int Parts, class Convert>
TSR_DEVICE void convert_columns(Matrix const& b, Stage const& stage, Part (&to)[Parts],
                                Convert&& convert) {
  constexpr int kOwn = kRuns * kTile / Threads;
  unsigned const column = threadIdx.x % kTile, first = threadIdx.x % Threads / kTile * kOwn;
#pragma unroll 2
  for (int run = 0; run < kOwn; ++run) {
    float values[8];
    read_run(b, stage, column, first + run, values);
    unsigned parts[Parts][4];
    convert(values, parts);
#pragma unroll
    for (int i = 0; i < Parts; ++i)
      to[i][first + run][column] = {parts[i][0], parts[i][1], parts[i][2], parts[i][3]};
  }
}

}  // namespace tsr::in_place
