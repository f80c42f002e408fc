// The FP32 engine's small blocks, for products too small, thin or shallow to repay a cast.
#pragma once

#include "raw.cuh"

namespace tsr {

// M x N of the result over one slice of K. A thread takes Rows x 4 of that.
template <int M, int N, int Depth, int Rows>
struct SmallBlock {
  using SharedStorage = Staged<float, M, N, Depth>;

  static TSR_DEVICE void multiply(RawParams const& params, SharedStorage& shared, Tile at,
                                  Slice slice) {
    constexpr int kThreads = M * N / (Rows * 4), kAcross = N < 32 ? N / 4 : 8;
    unsigned const t = opaque(threadIdx.x);
    int const lane = t % 32, warp = t / 32, warps_across = N / 4 / kAcross;
    int const row = (warp / warps_across * (32 / kAcross) + lane / kAcross) * Rows;
    int const column = (warp % warps_across * kAcross + lane % kAcross) * 4;
    constexpr int kRun = Rows < 4 ? Rows : 4;
    using Run = Packed<float, kRun>;
    float totals[Rows][4] = {};
    walk<kThreads, Depth>(params, shared, at, slice, totals, [&](auto& a, auto& b, auto& sums) {
#pragma unroll
      for (int k = 0; k < Depth; ++k) {
        if (k > 0 && k % kFp32Chain == 0) promote_all(totals, sums);
        float4 const y = *reinterpret_cast<float4 const*>(&b[k][column]);
#pragma unroll
        for (int i = 0; i < Rows; i += kRun) {
          Run const x = *reinterpret_cast<Run const*>(&a[k][row + i]);
          float const ys[] = {y.x, y.y, y.z, y.w};
#pragma unroll
          for (int n = 0; n < 4 * kRun; ++n) sums[i + n / 4][n % 4] += x.values[n / 4] * ys[n % 4];
        }
      }
    });
    write_block(params, at, slice, [&](auto const& writer) {
#pragma unroll
      for (int i = 0; i < Rows; ++i) writer.write(row + i, column, totals[i]);
    });
  }
};

template <int M, int N, int Depth, int Rows>
TSR_DEVICE void small_product(RawParams const& params) {
  using Block = SmallBlock<M, N, Depth, Rows>;
  __shared__ typename Block::SharedStorage shared;
  begin_kernel();
  int const blocks = gridDim.x / params.slices;
  Tile at = tile_at(blockIdx.x % blocks, blocks_of(params.m, M), blocks_of(params.n, N));
  at.row *= M, at.column *= N;
  if (is_mirrored(params, at.row / kTile, at.column / kTile)) return;
  Block::multiply(params, shared, at, Slice(params, blockIdx.x / blocks));
}

}  // namespace tsr
