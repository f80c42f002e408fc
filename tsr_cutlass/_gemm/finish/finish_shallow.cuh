// The finishing kernel, for a product so shallow that it multiplies too. It needs no `raw`, and so
// no bands. Its sums have the bits of fp32_small.cuh's.
#pragma once

#include "visit.cuh"

namespace tsr {

using ShallowPanel = float[kShallowDepth][kTile + 4];  // padded against bank conflicts

// Neighbouring threads read along the operand's contiguous axis.
TSR_DEVICE void stage_panel(ShallowJob const& job, Matrix const& x, int batch, int panel, int rows,
                            ShallowPanel& to) {
  float const* const first = address<float const>(x, job.batch, batch, panel * kTile, 0);
  bool const along_k = is_along_k(x);
  for (unsigned i = threadIdx.x; i < kTile * job.k; i += kFinishThreads) {
    int const row = along_k ? i / job.k : i % kTile, k = along_k ? i % job.k : i / kTile;
    to[k][row] = row < extent(rows, panel) ? first[row * x.row_stride + k * x.column_stride] : 0;
  }
}

template <class Tree>
TSR_DEVICE void finish_shallow(ShallowJob const& job) {
  __shared__ __align__(16) float scratch[kFinishThreads / 32][kStripRows * kStepColumns];
  __shared__ __align__(16) ShallowPanel a, b;
  int const warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  begin_kernel();
  for (int turn = blockIdx.x; turn < job.tiles; turn += gridDim.x) {
    Tile const tile = tile_at(job, turn);
    __syncthreads();
    stage_panel(job, job.a, tile.batch, tile.row, job.m, a);
    stage_panel(job, job.b, tile.batch, tile.column, job.n, b);
    __syncthreads();
    int const row = tile.row * kTile + warp * kStripRows;
    if (row >= job.m) continue;
    Strip strip(job, tile.batch, row, tile.column * kTile, kStepsAcross, false);
    strip.scratch = scratch[warp];
    float const* const c = job.c.data ? strip.address<float const>(job.c) : nullptr;
    float const alpha = job.alpha, beta = job.beta;
    visit_strip<Tree>(strip, [&](int step) {
      Fragment sums;
      sums.clear();
      for (int k = 0; k < job.k; ++k) {
        float const y = b[k][step * kStepColumns + lane];
        auto const* const x = static_cast<float const*>(
            __builtin_assume_aligned(a[k] + warp * kStripRows, sizeof(float4)));
#pragma unroll
        for (int i = 0; i < kStripRows; ++i) sums[i] = fmaf(x[i], y, sums[i]);
      }
      if (c) {
        Fragment const addend = strip.load(c, job.c, step);
#pragma unroll
        for (int i = 0; i < kStripRows; ++i) sums[i] = fmaf(alpha, sums[i], beta * addend[i]);
      } else {
#pragma unroll
        for (int i = 0; i < kStripRows; ++i) sums[i] *= alpha;
      }
      return sums;
    });
  }
}

}  // namespace tsr
