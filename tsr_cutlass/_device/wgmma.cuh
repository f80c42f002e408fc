// Hopper's warpgroup MMAs (wgmma), with A in shared memory or in registers.
#pragma once

#include <utility>

#include "cute/arch/mma_sm90.hpp"
#include "common.cuh"

namespace tsr {

template <class Mma, int... Places>
TSR_DEVICE void call_on_sums(float* sums, uint64_t a, uint64_t b, bool adds,
                             std::integer_sequence<int, Places...>) {
  using cute::SM90::GMMA::ScaleOut;
  Mma::fma(a, b, sums[Places]..., adds ? ScaleOut::One : ScaleOut::Zero);
}

// FP16, with both operands in shared memory. It writes the first Width columns of `sums`.
template <int Width, class Accumulator>
TSR_DEVICE void wgmma(Accumulator& sums, uint64_t a, uint64_t b, bool adds) {
  using namespace cute;
  if constexpr (Width == 160) {
    // CuTe has this width only among its extended shapes, which would triple the time of a build.
#define TSR_FOUR(i) "+f"(sums(i)), "+f"(sums(i + 1)), "+f"(sums(i + 2)), "+f"(sums(i + 3))
#define TSR_SIXTEEN(i) TSR_FOUR(i), TSR_FOUR(i + 4), TSR_FOUR(i + 8), TSR_FOUR(i + 12)
    asm volatile(
        "{ .reg .pred adds; setp.ne.b32 adds, %82, 0; "
        "wgmma.mma_async.sync.aligned.m64n160k16.f32.f16.f16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, "
        "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, "
        "%35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, "
        "%52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, "
        "%69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79}, "
        "%80, %81, adds, 1, 1, 0, 0; }"
        : TSR_SIXTEEN(0), TSR_SIXTEEN(16), TSR_SIXTEEN(32), TSR_SIXTEEN(48), TSR_SIXTEEN(64)
        : "l"(a), "l"(b), "r"(int(adds)));
#undef TSR_SIXTEEN
#undef TSR_FOUR
  } else {
    using Mma =
        decltype(SM90::GMMA::ss_op_selector<half_t, half_t, float, Shape<_64, Int<Width>, _16>>());
    call_on_sums<Mma>(sums.data(), a, b, adds, std::make_integer_sequence<int, Width / 2>{});
  }
}

// These keep the compiler from moving the registers' uses across a point.
template <class T, int N>
TSR_DEVICE void fence(T (&registers)[N]) {
#pragma unroll
  for (T& x : registers) {
    if constexpr (std::is_array_v<T>) {
      fence(x);
    } else {
      cute::warpgroup_fence_operand(x);
    }
  }
}

// Starts one wgmma with A in registers, which adds to the sums or replaces them.
template <class Mma, int N, size_t... I>
TSR_DEVICE void wgmma(float (&sums)[N], unsigned const (&a)[4], uint64_t b, bool adds,
                      std::index_sequence<I...> = {}) {
  using cute::SM90::GMMA::ScaleOut;
  if constexpr (sizeof...(I) == N) {
    Mma::fma(a[0], a[1], a[2], a[3], b, sums[I]..., adds ? ScaleOut::One : ScaleOut::Zero);
  } else {
    wgmma<Mma>(sums, a, b, adds, std::make_index_sequence<N>{});
  }
}

// Which of a thread's two rows holds that accumulator.
TSR_DEVICE constexpr int row_in_pair(int sum) { return sum / 2 % 2; }

// A descriptor's start address field, which counts in 16 bytes.
TSR_DEVICE unsigned descriptor_start(void const* p) { return shared_address(p) / 16 & 0x3fff; }

}  // namespace tsr
