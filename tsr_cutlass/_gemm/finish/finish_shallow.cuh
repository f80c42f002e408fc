// The finishing kernel, for a product so shallow that it multiplies too. It needs no `raw`, and so
// no bands. Its sums have the bits of fp32_small.cuh's.
#pragma once

#include "visit.cuh"

namespace tsr {

using ShallowPanel = float[kShallowDepth][kTile + 4];  // padded against bank conflicts

// Neighbouring threads read along the operand's contiguous axis.
TSR_DEVICE void stage_panel(ShallowParams const& params, Matrix const& x, int batch, int panel,
                            int rows, ShallowPanel& to) {
  float const* const first = address<float const>(x, params.batch, batch, panel * kTile, 0);
  bool const along_k = is_along_k(x);
  for (unsigned i = threadIdx.x; i < kTile * params.k; i += kFinishThreads) {
    int const row = along_k ? i / params.k : i % kTile, k = along_k ? i % params.k : i / kTile;
    to[k][row] = row < extent(rows, panel) ? first[row * x.row_stride + k * x.column_stride] : 0;
  }
}

template <class Tree>
TSR_DEVICE void finish_shallow(ShallowParams const& params) {
  __shared__ __align__(16) float scratch[kFinishThreads / 32][kStripRows * kStepColumns];
  __shared__ __align__(16) ShallowPanel a, b;
  int const warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  begin_kernel();
  for (int work_id = blockIdx.x; work_id < params.tiles; work_id += gridDim.x) {
    Tile const tile = tile_at(params, work_id);
    __syncthreads();
    stage_panel(params, params.a, tile.batch, tile.row, params.m, a);
    stage_panel(params, params.b, tile.batch, tile.column, params.n, b);
    __syncthreads();
    int const row = tile.row * kTile + warp * kStripRows;
    if (row >= params.m) continue;
    Strip strip(params, tile.batch, row, tile.column * kTile, kStepsAcross, false);
    strip.scratch = scratch[warp];
    float const* const c = params.c.data ? strip.address<float const>(params.c) : nullptr;
    float const alpha = params.alpha, beta = params.beta;
    visit_strip<Tree>(strip, [&](int step) {
      Fragment sums;
      sums.clear();
      for (int k = 0; k < params.k; ++k) {
        float const y = b[k][step * kStepColumns + lane];
        auto const* const x = static_cast<float const*>(
            __builtin_assume_aligned(a[k] + warp * kStripRows, sizeof(float4)));
#pragma unroll
        for (int i = 0; i < kStripRows; ++i) sums[i] = fmaf(x[i], y, sums[i]);
      }
      if (c) {
        Fragment const addend = strip.load(c, params.c, step);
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
