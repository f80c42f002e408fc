// Forward substitution in FP32: solves L X = B in place, for an L of at most kLeaf rows.
//
// A block takes 32 columns of B. Each warp holds 32 of their rows in registers, a column to a lane.
// The warps solve for their rows in turn, and the later ones subtract those rows' terms from
// theirs. No block of L is inverted, so the residual is small however ill-conditioned L is.
#pragma once

#include "common.cuh"
#include "cp_async.cuh"

namespace tsr {

constexpr int kWarps = kLeaf / 32;

// 32 x 32 values as [column][row]. The padding spreads a warp's 16-byte reads over the banks.
using Square = Packed<float, 4>[32][9];

TSR_DEVICE float& entry(Square& square, int row, int column) {
  return square[column][row / 4].values[row % 4];
}

// Calls `visit` on each entry of the square at that corner of x, with its place in shared and in
// global memory. The lanes run along x's contiguous axis.
template <class Visit>
TSR_DEVICE void for_square(Square& square, Matrix const& x, float* origin, int top, int left,
                           Visit visit) {
  bool const lanes_run_down = abs(x.row_stride) < abs(x.column_stride);
  int const down = lanes_run_down ? own_lane() : 0, across = lanes_run_down ? 0 : own_lane();
  int row = top + down, column = left + across;
  float* near = &entry(square, down, across);
  float* far = origin + row * x.row_stride + column * x.column_stride;
#pragma unroll 8
  for (int i = 0; i < 32; ++i, row += !lanes_run_down, column += lanes_run_down) {
    visit(*near, far, row, column);
    near += lanes_run_down ? sizeof square[0] / 4 : 1;
    far += lanes_run_down ? x.column_stride : x.row_stride;
  }
}

// x / divisor, by one Newton step. A division's branches would take most of the kernel's time.
TSR_DEVICE float quotient(float x, float divisor, float reciprocal) {
  float const rough = x * reciprocal, refined = fmaf(fmaf(-rough, divisor, x), reciprocal, rough);
  return isfinite(refined) ? refined : rough;
}

TSR_KERNEL(substitute, kLeaf, 2)(TSR_ARGUMENT(SubstituteParams) p) {
  extern __shared__ Square squares[][2];  // for each warp
  static_assert(kWarps * sizeof squares[0] == kSharedBytes);
  __shared__ float solved[2][32][32];
  int const warp = warp_uniform(threadIdx.x / 32), lane = threadIdx.x % 32, top = 32 * warp;
  int const groups = blocks_of(p.columns, 32), steps = blocks_of(p.rows, 32);
  int const position = blockIdx.x / groups, left = blockIdx.x % groups * 32;
  float* const l = address<float>(p.l, p.batch, position, 0, 0);
  float* const b = address<float>(p.b, p.batch, position, 0, 0);

  auto load_l = [&](int step) {
    for_square(squares[warp][step % 2], p.l, l, top, 32 * step,
               [&](float& to, float* from, int row, int column) {
                 bool const is_used = row < p.rows && column <= row - p.is_unit;
                 cp_async<4>(&to, is_used ? from : l, is_used);
               });
    cp_async_commit();
  };

  begin_kernel();
  Square& staged = squares[warp][1];
  for_square(staged, p.b, b, top, left, [&](float& to, float* from, int row, int column) {
    bool const is_inside = row < p.rows && column < p.columns;
    cp_async<4>(&to, is_inside ? from : b, is_inside);
  });
  load_l(0);
  cp_async_wait<0>();
  __syncwarp();
  float x[32];
#pragma unroll
  for (int row = 0; row < 32; ++row) x[row] = entry(staged, row, lane);

#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    Square& own = squares[warp][step % 2];
    cp_async_wait<0>();
    __syncwarp();
    if (warp == step) {
      float const diagonal = p.is_unit ? 1 : entry(own, lane, lane), reciprocal = 1 / diagonal;
      // Four rows at a time, after which the others move up. Unrolled, this loop would spill.
#pragma unroll 1
      for (int first = 0; first < 32; first += 4) {
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          float const known = quotient(x[k], __shfl_sync(kWholeWarp, diagonal, first + k),
                                       __shfl_sync(kWholeWarp, reciprocal, first + k));
          solved[step % 2][first + k][lane] = known;
#pragma unroll
          for (int row = k + 1; row < 32; ++row) {
            x[row] -= own[first + k][(first / 4 + row / 4) % 8].values[row % 4] * known;
          }
        }
#pragma unroll
        for (int row = 4; row < 32; ++row) x[row - 4] = x[row];
      }
#pragma unroll
      for (int row = 0; row < 32; ++row) x[row] = solved[step % 2][row][lane];
    }
    bool const is_below = warp > step && warp < steps;
    if (is_below) load_l(step + 1);
    __syncthreads();
    if (is_below) {
      float sums[32] = {};
#pragma unroll 2
      for (int k = 0; k < 32; ++k) {
        float const known = solved[step % 2][k][lane];
#pragma unroll
        for (int row = 0; row < 32; ++row) sums[row] += entry(own, row, k) * known;
      }
#pragma unroll
      for (int row = 0; row < 32; ++row) x[row] -= sums[row];
    }
  }

#pragma unroll
  for (int row = 0; row < 32; ++row) entry(staged, row, lane) = x[row];
  __syncwarp();
  for_square(staged, p.b, b, top, left, [&](float& from, float* to, int row, int column) {
    if (row < p.rows && column < p.columns) *to = from;
  });
}

}  // namespace tsr
