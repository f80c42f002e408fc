// Warp-level MMAs (mma.sync), for every GPU from Ampere on. Each adds its product to `sums`.
#pragma once

#include "common.cuh"

namespace tsr {

// 16 x 8 x 16.
TSR_DEVICE void mma_bf16(float* sums, unsigned const (&a)[4], unsigned const* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// 16 x 8 x 8.
TSR_DEVICE void mma_bf16_k8(float (&sums)[4], unsigned const* a, unsigned b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(b));
}

// 8 x 8 x 4.
TSR_DEVICE void mma_fp64_k4(double* sums, double a, double b) {
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
      : "+d"(sums[0]), "+d"(sums[1])
      : "d"(a), "d"(b));
}

// 16 x 8 x 16, in the order of K. Hopper needs 16 rows for its full rate.
template <class T>
TSR_DEVICE void mma_fp64(double (&sums)[4], T const (&x)[8], T const (&y)[4]) {
  double const a[] = {x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]};
  double const b[] = {y[0], y[1], y[2], y[3]};
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, "
      "{%4,%5,%6,%7,%8,%9,%10,%11}, {%12,%13,%14,%15}, {%0,%1,%2,%3};"
      : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(a[4]), "d"(a[5]), "d"(a[6]), "d"(a[7]),
        "d"(b[0]), "d"(b[1]), "d"(b[2]), "d"(b[3]));
#else
#pragma unroll
  for (int n = 0; n < 8; ++n) mma_fp64_k4(sums + n % 2 * 2, a[n], b[n / 2]);
#endif
}

}  // namespace tsr
