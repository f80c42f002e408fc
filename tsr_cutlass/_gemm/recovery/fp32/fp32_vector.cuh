// The FP32 engine's matrix-vector product. It reads the matrix once, straight into registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "raw.cuh"

namespace tsr {

// A holds the vectors, of type `X`, and B the matrix, of type `Y`. A thread computes `Vectors` x
// `Lines` of the result over every `lanes_in_k`-th k, with `Depth` loads in flight. It loads single
// elements, which suits any layout and alignment. If `Packed`, its lines are adjacent in memory,
// and it loads them together.
template <class X, class Y, int Vectors, int Lines, int Depth, bool Packed>
struct VectorBlock {
  // The error bound allows 16 roundings of 2^-24. A chain takes this many, and the sum over a warp
  // 5.
  static constexpr int kChain = 8;
  static constexpr int kSums = Vectors * Lines;

  struct alignas(Packed ? Lines * sizeof(Y) : sizeof(Y)) Pack {
    Y values[Lines];
  };

  VectorParams const& params;
  int const lanes_in_k = 1 << params.log_lanes_in_k,
            lanes_in_n = kVectorThreads >> params.log_lanes_in_k;
  // Neighbours in a warp follow the matrix's contiguous axis.
  bool const along_k = !Packed && is_along_k(params.b);
  float totals[Vectors][Lines] = {}, sums[Vectors][Lines] = {};

  TSR_DEVICE int column_of(int lane_in_n, int line) const {
    return Packed ? lane_in_n * Lines + line : line * lanes_in_n + lane_in_n;
  }

  // Past the result's edge a thread repeats the last row or column.
  TSR_DEVICE void accumulate(Tile at, Slice slice) {
    unsigned const t = threadIdx.x;
    int const lane_in_k = along_k ? t & (lanes_in_k - 1) : t * lanes_in_k / kVectorThreads;
    int const lane_in_n = along_k ? t >> params.log_lanes_in_k : t & (lanes_in_n - 1);
    int const first = slice.begin + lane_in_k;
    X const* const a = address<X const>(params.a, params.batch, at.batch, 0, first);
    Y const* const b = address<Y const>(params.b, params.batch, at.batch, 0, first);
    X const* vectors[Vectors];
    Y const* lines[Lines];
#pragma unroll
    for (int i = 0; i < Vectors; ++i)
      vectors[i] = a + min(at.row + i, params.m - 1) * params.a.row_stride;
#pragma unroll
    for (int j = 0; j < Lines; ++j) {
      int const column = at.column + column_of(lane_in_n, j);
      lines[j] = Packed ? b + min(column, params.n - Lines)
                        : b + min(column, params.n - 1) * params.b.row_stride;
    }

    int64_t const a_step = params.a.column_stride * lanes_in_k,
                  b_step = params.b.column_stride * lanes_in_k;
    auto add = [&](int terms) {
      X x[Depth][Vectors] = {};
      Pack y[Depth] = {};
#pragma unroll
      for (int k = 0; k < Depth; ++k) {
        if (Packed && k < terms) y[k] = *reinterpret_cast<Pack const*>(lines[0]);
#pragma unroll
        for (int j = 0; j < Lines; lines[j++] += b_step) {
          if (!Packed && k < terms) y[k].values[j] = *lines[j];
        }
#pragma unroll
        for (int i = 0; i < Vectors; vectors[i++] += a_step) {
          if (k < terms) x[k][i] = *vectors[i];
        }
      }
#pragma unroll
      for (int k = 0; k < Depth; ++k) {
#pragma unroll
        for (int n = 0; n < kSums; ++n)
          sums[n / Lines][n % Lines] += float(x[k][n / Lines]) * float(y[k].values[n % Lines]);
        if ((k + 1) % kChain == 0 || k + 1 == Depth) promote_all(totals, sums);
      }
    };
    int terms = (slice.end - first + lanes_in_k - 1) >> params.log_lanes_in_k;
    pdl_wait();
    // All threads run the same number of rounds, or a warp would wait for memory in both branches.
    int rounds = ((slice.end - slice.begin) >> params.log_lanes_in_k) / Depth;
#pragma unroll 1
    for (; rounds > 0; --rounds, terms -= Depth) add(Depth);
    if (terms > 0) add(terms);
  }

  // Adds the lanes' sums in a fixed order: within a warp in FP32, and then in FP64.
  TSR_DEVICE void write(Tile at, Slice slice) {
    __shared__ float of_threads[kSums][kVectorThreads];
    int const bits_of_k = along_k ? lanes_in_k - 1 : -lanes_in_n;  // in a thread's number
    float own[kSums];
#pragma unroll
    for (int n = 0; n < kSums; ++n)
      own[n] = totals[n / Lines][n % Lines] + sums[n / Lines][n % Lines];
#pragma unroll
    for (int bit = 1; bit < 32; bit *= 2) {
      if (!(bit & bits_of_k)) continue;
#pragma unroll
      for (int n = 0; n < kSums; ++n) own[n] += shuffle_xor(own[n], bit);
    }
#pragma unroll
    for (int n = 0; n < kSums; ++n) of_threads[n][threadIdx.x] = own[n];

    int const apart = along_k ? 32 : max(32, lanes_in_n),
              span = along_k ? lanes_in_k : kVectorThreads;
    write_block(params, at, slice, [&](auto const& writer) {
      __syncthreads();
#pragma unroll 1
      for (unsigned entry = threadIdx.x; entry < kSums * lanes_in_n; entry += kVectorThreads) {
        int const n = entry * lanes_in_k / kVectorThreads, lane_in_n = entry & (lanes_in_n - 1);
        float const* const parts = of_threads[n] + (along_k ? lane_in_n * lanes_in_k : lane_in_n);
        float of_warps[kVectorThreads / 32];
#pragma unroll
        for (int warp = 0; warp < kVectorThreads / 32; ++warp)
          of_warps[warp] = warp * apart < span ? parts[warp * apart] : 0;
        double total[1] = {};
#pragma unroll
        for (float part : of_warps) total[0] += part;
        writer.write(n / Lines, column_of(lane_in_n, n % Lines), total);
      }
    });
  }

  TSR_DEVICE void run() {
    pdl_launch_dependents();
    Tile at = {0, 0, int(blockIdx.x)};
    if (gridDim.x > params.blocks_across) {  // blocks that read the same lines then run together
      Tile const swapped = tile_at(blockIdx.x, params.blocks_across, blocks_of(params.m, Vectors));
      at = {swapped.batch, swapped.column * Vectors, swapped.row};
    }
    at.column *= Lines * lanes_in_n;
    Slice const slice(params, blockIdx.y);
    accumulate(at, slice);
    write(at, slice);
  }
};

}  // namespace tsr
