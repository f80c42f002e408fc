// How the first pass with fused conversion rounds a thread's two rows, and what it records of them.
#pragma once

#include "dither.cuh"
#include "pipeline_sm90.cuh"
#include "summary.cuh"
#include "value_parts.cuh"

namespace tsr::fused_pass {

using namespace pipeline;

// One step, as MMAs take it: the rounded values in FP16, and their squares in BF16.
struct Converted {
  unsigned values[4], squares[4];
};

struct Row {
  float to_grid;       // zero if the row's sample gives no scale that is in range
  unsigned tiny_from;  // as `zero_last` has it
  float top = 0;
  int tiny = 0;  // a bound on their number

  // The root of the scale in which it is rounded, which is the cast's.
  static TSR_DEVICE float root_of(Sampled sampled) {
    float const root = guess_of(sampled) * float(kSharedRoot);
    return root >= float(1 / kLargestRoot) && root <= float(kLargestRoot) ? root : 0;
  }

  TSR_DEVICE explicit Row(Sampled sampled) {
    float const root = root_of(sampled), inverse = inverse_root(root);
    to_grid = inverse * inverse;
    tiny_from = 2 * __float_as_uint(fmaxf(root * root * float(kFp16Tiny), FLT_TRUE_MIN)) - 1;
  }
};

// The cast's dither. A step has two runs in each of two rows, so each lane of a quad hashes one.
struct Dither {
  unsigned run;    // its row's key, plus the number of its next run
  unsigned first;  // the factor for the first of the two places in a run that this thread holds

  TSR_DEVICE Dither(PanelInfo const& info, int first_k) : first(1) {
    unsigned const lane = own_thread() % 4;
    run = info.keys[own_thread() / 4 * 2 + lane % 2] + first_k / kSampleRun + lane / 2;
    if (lane & 1) first *= kDitherStep * kDitherStep;
    if (lane & 2) first *= kDitherStep * kDitherStep * kDitherStep * kDitherStep;
  }
};

// It has no branch, so that its instructions can be interleaved.
TSR_DEVICE void convert(float const (&values)[8], Dither& dither, Row (&rows)[2], Converted& to) {
  unsigned const hashed = hash(dither.run);
  dither.run += kMmaDepth / kSampleRun;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    Row& row = rows[r];
    auto own = [&](int i) { return values[i / 2 * 4 + 2 * r + i % 2]; };
    auto larger = [&](int i) { return maximum(fabsf(own(i)), fabsf(own(i + 1))); };
    auto ordered = [&](int i) { return zero_last(own(i)); };
    row.top = maximum(row.top, maximum(larger(0), larger(2)));
    bool const some_tiny =
        min(__vimin3_u32(ordered(0), ordered(1), ordered(2)), ordered(3)) < row.tiny_from;
    float const floor = some_tiny ? float(kTinySquare) : 0;
    row.tiny += some_tiny ? 4 : 0;
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      unsigned const first = __shfl_sync(kWholeWarp, hashed, 2 * run + r, 4) * dither.first;
      float const x = own(2 * run) * row.to_grid, y = own(2 * run + 1) * row.to_grid;
      asm("cvt.rz.f16x2.f32 %0, %1, %2;"
          : "=r"(to.values[2 * run + r])
          : "f"(__uint_as_float(add_dither(y, first * kDitherStep))),
            "f"(__uint_as_float(add_dither(x, first))));
      float const second = fmaf(y, y, floor);
      to.squares[2 * run + r] = to_bf16(fmaf(x, x, floor), second);
    }
  }
}

}  // namespace tsr::fused_pass
