// The FP64 engine, on Tensor Cores.
#pragma once

#include "raw.cuh"

namespace tsr::fp64 {

// A block takes a quarter of a tile, and each of its warps 32 x 16 of that.
constexpr int kSide = kTile / 2, kDepth = 16, kChain = 64;
static_assert(kUtilityThreads == 32 * (kSide / 32) * (kSide / 16));

// Adds a 16 x 8 x 4 product. Hopper needs the larger instruction for its full rate.
TSR_DEVICE void mma(double* upper, double* lower, double a_upper, double a_lower, double b) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
      "{%0,%1,%2,%3};"
      : "+d"(upper[0]), "+d"(upper[1]), "+d"(lower[0]), "+d"(lower[1])
      : "d"(a_upper), "d"(a_lower), "d"(b));
#else
  auto half = [&](double* sums, double a) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(sums[0]), "+d"(sums[1])
        : "d"(a), "d"(b));
  };
  half(upper, a_upper), half(lower, a_lower);
#endif
}

// `T` is the type of the operands, of C and of `raw`.
template <class T>
TSR_DEVICE void recover(RawJob const& call) {
  __shared__ Staged<T, kSide, kSide, kDepth> shared;
  begin_kernel();
  int const length = length_of(call, call.list);
  int const lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int const row = warp % 2 * 32 + lane / 4, column = warp / 2 * 16;
  for (int item = blockIdx.x; item < 4 * length * call.slices; item += gridDim.x) {
    Tile at = tile_at(call, call.list, item / 4 % length);
    if (is_mirrored(call, at.row, at.column)) continue;
    at.row = at.row * kTile + item % 2 * kSide,
    at.column = at.column * kTile + item / 2 % 2 * kSide;
    if (at.row >= call.m || at.column >= call.n) continue;
    Slice const slice(call, item / 4 / length);

    double totals[8][2] = {};  // [4 * (8 columns) + (8 rows)][column]
    walk<kUtilityThreads, kChain>(
        call, shared, at, slice, totals, [&](auto& a, auto& b, auto& sums) {
#pragma unroll
          for (int step = 0; step < kDepth; step += 4) {
            int const k = step + lane % 4;
#pragma unroll
            for (int n = 0; n < 8; n += 2) {
              mma(sums[n], sums[n + 1], a[k][row + n % 4 * 8], a[k][row + n % 4 * 8 + 8],
                  b[k][column + n / 4 * 8 + lane / 4]);
            }
          }
        });
    write_block(call, at, slice, [&](auto const& writer) {
#pragma unroll
      for (int n = 0; n < 8; ++n)
        writer.write(row + n % 4 * 8, column + n / 4 * 8 + lane % 4 * 2, totals[n]);
    });
  }
}

}  // namespace tsr::fp64

TSR_KERNEL(fp64_float32, tsr::kUtilityThreads, 1)(TSR_ARGUMENT(tsr::RawJob) call) {
  tsr::fp64::recover<float>(call);
}

TSR_KERNEL(fp64_float64, tsr::kUtilityThreads, 1)(TSR_ARGUMENT(tsr::RawJob) call) {
  tsr::fp64::recover<double>(call);
}
