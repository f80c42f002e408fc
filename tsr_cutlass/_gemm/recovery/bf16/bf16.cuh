// The BF16 engine: each value as three BF16 parts, and six products. It has FP32's range, so it
// needs no scales and no cast. bf16_sm90.cuh and bf16_sm80.cuh each add a loop over K.
#pragma once

#include "element_types.cuh"
#include "mma.cuh"
#include "raw.cuh"
#include "value_parts.cuh"

namespace tsr::bf16 {

enum { kHigh, kMiddle, kLow, kParts };
using Fragments = unsigned[kParts][4];

// What splitting finds among the values.
enum : unsigned { kHuge = 1, kInfinite = 2 };

TSR_DEVICE float value_at(Matrix const& x, int64_t offset) {
  float value;
  with_real_type(kAnyType ? x.dtype : kFloat32, [&](auto type) {
    value = as_float32(static_cast<decltype(type) const*>(x.data)[offset]);
  });
  return value;
}

// Both operands are multiplied by a power of two before they are split. Usually it is kLift, so
// that even a subnormal has exact parts and a normal high part. If a sample shows that sums would
// then overflow, it is kDrop instead. Values that do not suit the choice go through `split_any`,
// and their 16 rows are recomputed in FP64.
struct Scaling {
  bool lowers = false;

  // By a whole warp. Every warp of a launch comes to the same choice.
  static TSR_DEVICE Scaling of(RawParams const& params) {
    unsigned const lane = threadIdx.x % 32, k = __umulhi(lane * 0x9e3779b9, params.k);
    auto sample = [&](Matrix const& x, int rows) {
      float const size =
          fabsf(value_at(x, __umulhi(lane << 27, rows) * x.row_stride + k * x.column_stride));
      return size <= FLT_MAX ? size : 0;
    };
    float const a = sample(params.a, params.m), b = sample(params.b, params.n);
    constexpr float kMargin = 16, kLargestSum = 0x1p128 / (kLift * kLift);
    bool const overflows =
        a * b >= kLargestSum / kMargin * rsqrtf(params.k) || fmaxf(a, b) >= kUnraisable / kMargin;
    Scaling const lower{true};
    return {__any_sync(kWholeWarp, overflows) &&
            __all_sync(kWholeWarp, lower.suits(a) && lower.suits(b))};
  }

  TSR_DEVICE float factor() const { return lowers ? float(kDrop) : float(kLift); }
  TSR_DEVICE float undo() const {
    return lowers ? float(1 / (kDrop * kDrop)) : float(1 / (kLift * kLift));
  }
  TSR_DEVICE float safe() const { return lowers ? 0 : float(kSafe); }

  // A lowered value's parts must have normal products with any other's.
  TSR_DEVICE bool suits(float size) const {
    return lowers ? size != INFINITY && !(size != 0 && size < float(0x1p-50 / kDrop))
                  : !(size >= kUnraisable);
  }

  static constexpr float kUnraisable = 0x1p127 / kLift;
};

// Calls multiply(part of A, part of B) for the five products other than high times high. The
// smallest come first, since each addition to a larger sum truncates.
template <class Multiply>
TSR_DEVICE void for_small_products(Multiply multiply) {
  multiply(kHigh, kLow), multiply(kLow, kHigh), multiply(kMiddle, kMiddle);
  multiply(kHigh, kMiddle), multiply(kMiddle, kHigh);
}

// Splits values that may be huge or infinite. Returns which of those any lane of the warp found.
//
// An inf goes into the low part, and its high part becomes 1 with the same sign. A low part is
// multiplied only by high parts, which are zero only for a zero. So each product is inf or NaN
// exactly when FP32's is.
TSR_DEVICE unsigned split_any(float (&values)[8], Fragments& parts, Scaling scaling) {
  unsigned found = 0, lost = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float const size = fabsf(values[i]);
    found |= size == INFINITY ? kInfinite : size >= scaling.safe() ? kHuge : 0;
    if (!scaling.suits(size)) lost |= 1 << i, values[i] = copysignf(1, values[i]);
  }
  split_bf16(values, scaling.factor(), parts);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    unsigned const half = 0xffffu << i % 2 * 16, infinite = parts[kHigh][i / 2] | 0x7f807f80;
    if (lost >> i & 1) parts[kLow][i / 2] |= infinite & half;
  }
  return __reduce_or_sync(kWholeWarp, found);
}

// The largest magnitude among some high parts. It leaves out NaN, which spreads as it should.
struct Largest {
  __nv_bfloat162 pair = {};

  TSR_DEVICE void see(Fragments const& parts) {
#pragma unroll
    for (unsigned const& high : parts[kHigh])
      pair = __hmax2(pair, __habs2(reinterpret_cast<__nv_bfloat162 const&>(high)));
  }

  // In any lane of the warp, of values that were raised.
  TSR_DEVICE bool reaches(float size) const {
    float const limit = size * float(kLift);
    return __any_sync(kWholeWarp, __low2float(pair) >= limit || __high2float(pair) >= limit);
  }
};

// A whole warp splits several steps at once, by the cheapest way that suits their values.
template <int Steps>
TSR_DEVICE unsigned split(float (&values)[Steps][8], Fragments (&parts)[Steps], Scaling scaling) {
  float top = 0;
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    float const(&x)[8] = values[step];
    auto pair = [&](int i) { return fmaxf(fabsf(x[i]), fabsf(x[i + 1])); };
    float const own = fmaxf(fmaxf(pair(0), pair(2)), fmaxf(pair(4), pair(6)));
    top = step == 0 ? own : fmaxf(top, own);
  }
  auto split_all = [&] {
#pragma unroll
    for (int i = 0; i < Steps; ++i) split_bf16(values[i], scaling.factor(), parts[i]);
  };
  auto all_suit = [&] {
    bool suit = scaling.suits(top);
#pragma unroll
    for (int i = 0; i < 8 * Steps && scaling.lowers; ++i)
      suit &= scaling.suits(fabsf(values[i / 8][i % 8]));
    return __all_sync(kWholeWarp, suit);
  };
  unsigned found = 0;
  if (__builtin_expect(!__any_sync(kWholeWarp, top >= scaling.safe()), true)) {
    split_all();
  } else if (all_suit()) {
    split_all(), found = kHuge;
  } else {
#pragma unroll
    for (int i = 0; i < Steps; ++i) found |= split_any(values[i], parts[i], scaling);
  }
  return found;
}

TSR_DEVICE unsigned split(float (&values)[8], Fragments& parts, Scaling scaling) {
  return split(reinterpret_cast<float (&)[1][8]>(values), reinterpret_cast<Fragments(&)[1]>(parts),
               scaling);
}

// Adds the inner sums to the totals, and leaves the rounding errors in `inner`. Unlike `promote` it
// works in place, which saves a set of registers. Inf and NaN stay in `inner`.
template <int N>
TSR_DEVICE void compensate(float (&totals)[N], float (&inner)[N], bool any_infinite) {
  if (__builtin_expect(!any_infinite, true)) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float const moved = totals[i] + inner[i] - totals[i];
      totals[i] += moved, inner[i] -= moved;
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    asm volatile(
        "{ .reg .f32 moved, size; .reg .pred finite;\n"
        "add.f32 moved, %0, %1; sub.f32 moved, moved, %0; abs.f32 size, moved;\n"
        "setp.lt.f32 finite, size, 0f7F800000;\n"
        "@finite add.f32 %0, %0, moved; @finite sub.f32 %1, %1, moved; }"
        : "+f"(totals[i]), "+f"(inner[i]));
  }
}

// Completes the totals, and tells the warp whether any of them is not finite.
//
// Tensor Cores truncate, so their sums are too small. The last rounding is tilted away from zero to
// make up for that. The tilt is under half of the last bit, so an exact sum stays as it is.
template <int N>
TSR_DEVICE bool complete(float (&totals)[N], float const (&inner)[N], int k, bool has_huge) {
  if (k >= kLeastTiltedDepth) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float const sum = totals[i] + inner[i], rest = inner[i] - (sum - totals[i]);
      totals[i] = sum + fmaxf(fmaf(sum, float(kTilt), rest), -FLT_MAX);  // NaN beside an inf
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) totals[i] += inner[i];
  }
  if (__builtin_expect(!has_huge, true)) return false;
  bool finite = true;
#pragma unroll
  for (float total : totals) finite &= isfinite(total);
  return !__all_sync(kWholeWarp, finite);
}

// One warp computes 16 rows again, in FP64, where raised values may have overflowed.
TSR_DEVICE void multiply_carefully(RawParams const& params, Tile at, int width, Slice slice) {
  constexpr int kBlocks = 4;  // of eight columns
  // As many steps of K as spill no registers.
  constexpr int kUnrolled = kAnyType ? 1 : __CUDA_ARCH_LIST__ >= 1200 ? 2 : 4;
  int const lane = opaque(threadIdx.x % 32), line = lane / 4;
#pragma unroll 1
  for (int const end = min(at.column + width, params.n); at.column < end;
       at.column += 8 * kBlocks) {
    int64_t const a = offset_of(params.a, params.batch, at.batch, at.row + line, 0);
    int64_t const b = offset_of(params.b, params.batch, at.batch, at.column + line, 0);
    double sums[2 * kBlocks][2] = {};
#pragma unroll kUnrolled
    for (int first = slice.begin; first < slice.end; first += 4) {
      int const k = first + lane % 4;
      auto read = [&](int64_t from, Matrix const& x, int row, int rows) -> double {
        bool const inside = k < slice.end && row + opaque(line) < rows;
        return inside ? value_at(x, from + row * x.row_stride + k * x.column_stride) : 0.f;
      };
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        double const x = read(a, params.a, i % 2 * 8, params.m - at.row);
        mma_fp64_k4(sums[i], x, read(b, params.b, i / 2 * 8, params.n - at.column));
      }
    }
    write_block(params, at, slice, [&](auto const& writer) {
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i)
        writer.write(i % 2 * 8 + line, i / 2 * 8 + lane % 4 * 2, sums[i]);
    });
  }
}

}  // namespace tsr::bf16
