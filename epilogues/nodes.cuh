// The visitor nodes that a traced epilogue is made of.
#pragma once

#include "operations.cuh"
#include "visitor.cuh"

namespace tsr {

// The first leaf in a Tensor Core kernel: undoes the scales, and forms alpha*P + beta*C.
struct Linear : Callbacks {
  using Callbacks::Callbacks;
  Real const* c;
  float4 row_roots[kStripRows / 4];
  float column_root;
  Real alpha, beta;

  TSR_DEVICE void begin() {
    alpha = strip.call->alpha, beta = strip.call->beta;
    c = strip.call->c.data ? strip.address<Real const>(strip.call->c) : nullptr;
#pragma unroll
    for (int i = 0; i < kStripRows / 4; ++i)
      row_roots[i] = reinterpret_cast<float4 const*>(strip.row_roots)[i];
  }

  TSR_DEVICE void begin_loop(int, int step) {
    column_root = strip.column_roots[step * kStepColumns + threadIdx.x % 32];
  }

  TSR_DEVICE Real root_of(int row) const {
    // FP64 values leave no registers to hold the roots in.
    return Real(sizeof(Real) == 8 ? strip.row_roots[row] : (&row_roots[0].x)[row]) * column_root;
  }

  // alpha * sum * root * root + addend. Where alpha times the root is exact, it is taken first, so
  // that a subnormal result is rounded only once.
  TSR_DEVICE Real combine(float sum, Real root, Real addend) const {
    Real const part = sum * root, factor = alpha * root;
    bool const exact = sizeof(Real) == 4 && fabs(factor) >= FLT_MIN && fabs(factor) <= FLT_MAX;
    return fma(exact ? factor : alpha, exact ? part : part * root, addend);
  }

  TSR_DEVICE Fragment visit(cutlass::Array<float, kStripRows> const& sums, int, int, int step) {
    Fragment values;
    if (strip.call->c.data) {
      Fragment const addend = strip.load(c, strip.call->c, step);
#pragma unroll
      for (int i = 0; i < kStripRows; ++i)
        values[i] = combine(sums[i], root_of(i), beta * addend[i]);
    } else if (alpha != 1) {
#pragma unroll
      for (int i = 0; i < kStripRows; ++i) values[i] = combine(sums[i], root_of(i), Real(-0.));
    } else {
#pragma unroll
      for (int i = 0; i < kStripRows; ++i) values[i] = sums[i] * root_of(i) * root_of(i);
    }
    return values;
  }
};

// The first leaf in the finishing kernel, where that is done already.
struct Finished : Callbacks {
  using Callbacks::Callbacks;

  TSR_DEVICE Fragment visit(Fragment const& values, int, int, int) { return values; }
};

// Lets a node take the same value twice.
struct Repeat : Callbacks {
  using Callbacks::Callbacks;

  template <class Accumulators>
  TSR_DEVICE Fragment visit(Accumulators const&, int, int, int, Fragment const& values) {
    return values;
  }
};

template <uint64_t Bits>
struct Constant : Callbacks {
  using Callbacks::Callbacks;

  template <class Accumulators>
  TSR_DEVICE Fragment visit(Accumulators const&, int, int, int) {
    Fragment values;
    values.fill(Real(__longlong_as_double(Bits)));
    return values;
  }
};

// A scalar, row, column or matrix: its strides say which, so one build serves them all.
template <int Index>
struct LoadOperand : Callbacks {
  using Callbacks::Callbacks;
  Real const* first;
  Real ahead;  // a scalar, or a row's value for the next step, whose load this step then hides
  Fragment values;

  TSR_DEVICE Matrix const& source() const { return strip.call->operands[Index]; }

  TSR_DEVICE void look_ahead(int step) {
    if (source().data && step < strip.steps && strip.rows(step)) {
      ahead = first[step * kStepColumns * source().column_stride];
    }
  }

  TSR_DEVICE void begin() {
    first = strip.address<Real const>(source()), ahead = source().value;
    if (!source().row_stride) look_ahead(0);
  }

  TSR_DEVICE void begin_loop(int, int step) {
    if (source().row_stride) {
      values = strip.load(first, source(), step);
    } else {
      values.fill(ahead);
      look_ahead(step + 1);
    }
  }

  template <class Accumulators>
  TSR_DEVICE Fragment visit(Accumulators const&, int, int, int) {
    return values;
  }
};

// Stores its first input in the result, or in extra output `Index`. Any other inputs only order it.
template <int Index = -1>
struct Store : Callbacks {
  using Callbacks::Callbacks;
  using T = cute::conditional_t<(Index < 0), Stored, Real>;
  T* first;

  TSR_DEVICE Matrix const& target() const {
    return Index < 0 ? strip.call->out : strip.call->outputs[Index];
  }

  TSR_DEVICE void begin() { first = strip.address<T>(target()); }

  template <class Accumulators, class... Others>
  TSR_DEVICE Fragment visit(Accumulators const&, int, int, int step, Fragment const& values,
                            Others const&...) {
    T* to = first + step * kStepColumns * target().column_stride;
    // Marked as streaming, so that it does not push the operands out of L2.
    strip.for_each_row(step, [&](int i) { __stcs(to, T(values[i])), to += target().row_stride; });
    return values;
  }
};

// Reduces each step down its rows, across its columns, or both, into a slot of its own. Recovery
// overwrites the slots of its tiles, and the fold kernel combines them last.
template <int Index, bool IsMax, bool Down, bool Across>
struct Reduce : Callbacks {
  using Callbacks::Callbacks;

  static TSR_DEVICE Real combine(Real x, Real y) { return IsMax ? maximum(x, y) : x + y; }

  static TSR_DEVICE Real across(Real x) {
#pragma unroll
    for (int lanes = 16; lanes > 0; lanes /= 2)
      x = combine(x, __shfl_xor_sync(kWholeWarp, x, lanes));
    return x;
  }

  template <class Accumulators>
  TSR_DEVICE Fragment visit(Accumulators const&, int, int, int step, Fragment const& values) {
    Call const& call = *strip.call;
    int const lane = threadIdx.x % 32, column = strip.column(step), rows = strip.rows(step);
    Real const neutral = IsMax ? -INFINITY : 0;
    Real result = neutral;
#pragma unroll
    for (int i = 0; i < kStripRows; ++i) {
      Real const x = i < rows ? values[i] : neutral;
      if constexpr (Down) {
        result = combine(result, x);
      } else if (Real const whole = across(x); i == lane) {
        result = whole;
      }
    }
    if constexpr (Down && Across) result = across(result);

    int64_t const height = Down ? blocks_of(call.m, kStripRows) : call.m;
    int64_t const width = Across ? blocks_of(call.n, kStepColumns) : call.n;
    int const i = Down ? strip.row / kStripRows : strip.row + lane;
    int const j = Across ? column / kStepColumns : column;
    if ((!Across || lane < (Down ? 1 : kStripRows)) && i < height && j < width) {
      static_cast<Real*>(call.outputs[Index].data)[(strip.batch * height + i) * width + j] = result;
    }
    return values;
  }
};

// Lifts a scalar functor to fragments, as CUTLASS's compute node wants it.
template <class Scalar>
struct Each {
  template <class T>
  struct Function {
    template <class... Inputs>
    TSR_DEVICE T operator()(Inputs const&... inputs) const {
      T values;
#pragma unroll
      for (int i = 0; i < T::kElements; ++i) values[i] = Scalar()(Real(inputs[i])...);
      return values;
    }
  };
};

template <class Scalar>
using Compute = cutlass::epilogue::fusion::Sm90Compute<Each<Scalar>::template Function, Real, Real,
                                                       cutlass::FloatRoundStyle::round_to_nearest>;

}  // namespace tsr
