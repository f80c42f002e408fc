// The visitor nodes that a traced epilogue is made of.
#pragma once

#include "reductions.cuh"
#include "visitor.cuh"

namespace tsr {

// The first leaf in a Tensor Core kernel: undoes the scales, and forms alpha*P + beta*C.
struct Linear : Callbacks {
  using Callbacks::Callbacks;
  static constexpr bool kIsFloat = sizeof(Real) == 4;  // FP64 leaves no registers for short cuts
  Real const* c;
  Real alpha, beta;
  Real ahead = 0, own = 0;  // where C is a row: its value for the next step, and for this one
  float shared_root = 0;    // of the strip's rows, or zero if they differ
  float column_root;

  TSR_DEVICE Matrix const& source() const { return strip.call->c; }

  TSR_DEVICE void begin() {
    alpha = strip.call->alpha, beta = strip.call->beta;
    c = source().data ? strip.address<Real const>(source()) : nullptr;
    if constexpr (!kIsFloat) return;
    strip.look_ahead(ahead, c, source(), 0);
    float const root = strip.row_roots[threadIdx.x % kStripRows];
    shared_root = __all_sync(kWholeWarp, root == strip.row_roots[0]) ? root : 0;
  }

  TSR_DEVICE void begin_loop(int, int step) {
    column_root = strip.column_roots[step * kStepColumns + threadIdx.x % 32];
    if constexpr (kIsFloat) own = ahead, strip.look_ahead(ahead, c, source(), step + 1);
  }

  TSR_DEVICE Real root_of(int row) const { return Real(strip.row_roots[row]) * column_root; }

  // Of a product with a power of two. FLT_MIN itself may have been rounded up to.
  static TSR_DEVICE bool is_exact(Real x) {
    return kIsFloat && fabs(x) > FLT_MIN && fabs(x) <= FLT_MAX;
  }

  // alpha * sum * root * root + addend. Where alpha times the root is exact, it is taken first, so
  // that a subnormal result is rounded only once.
  TSR_DEVICE Real combine(float sum, Real root, Real addend) const {
    Real const part = sum * root, factor = alpha * root;
    bool const exact = is_exact(factor);
    return fma(exact ? factor : alpha, exact ? part : part * root, addend);
  }

  // The shorter forms round as `combine` does. The first pass nearly always takes the first.
  TSR_DEVICE Fragment visit(cutlass::Array<float, kStripRows> const& sums, int, int, int step) {
    Real const root = Real(shared_root) * column_root, scale = alpha * (root * root);
    Real const addend = kIsFloat && source().data ? beta * own : Real(-0.);
    bool const varies = source().data && (!kIsFloat || source().row_stride);
    bool const has_one_scale =
        kIsFloat && __all_sync(kWholeWarp, is_exact(root * root) && is_exact(scale));
    Fragment values;
    if (__builtin_expect(has_one_scale && !varies, true)) {
#pragma unroll
      for (int i = 0; i < kStripRows; ++i) values[i] = fma(Real(sums[i]), scale, addend);
    } else if (alpha == 1 && !varies) {
#pragma unroll
      for (int i = 0; i < kStripRows; ++i)
        values[i] = fma(sums[i] * root_of(i), root_of(i), addend);
    } else {
      values.fill(addend);
      if (varies) {
        values = strip.load(c, source(), step);
#pragma unroll
        for (int i = 0; i < kStripRows; ++i) values[i] *= beta;
      }
#pragma unroll
      for (int i = 0; i < kStripRows; ++i) values[i] = combine(sums[i], root_of(i), values[i]);
    }
    return values;
  }
};

// The first leaf in the finishing kernel, where that is done already.
struct Finished : Callbacks {
  using Callbacks::Callbacks;

  TSR_DEVICE Fragment visit(Fragment const& values, int, int, int) { return values; }
};

// Passes its first input on. Any others only order it, for a graph that stores no result.
struct Pass : Callbacks {
  using Callbacks::Callbacks;

  template <class Accumulators, class... Others>
  TSR_DEVICE Fragment visit(Accumulators const&, int, int, int, Fragment const& values,
                            Others const&...) {
    return values;
  }
};

// Constants are part of the kernel's argument, so that a new value needs no build.
template <class T, int Word>
TSR_DEVICE T constant(Call const& call) {
  if constexpr (sizeof(T) == 8) {
    return __hiloint2double(call.constants[Word + 1], call.constants[Word]);
  } else {
    return __uint_as_float(call.constants[Word]);
  }
}

// Applies a chain of scalar operations to each entry.
template <class Scalar>
struct Compute : Callbacks {
  using Callbacks::Callbacks;

  template <class Accumulators, class... Inputs>
  TSR_DEVICE Fragment visit(Accumulators const&, int, int, int, Inputs const&... inputs) {
    Fragment values;
#pragma unroll
    for (int i = 0; i < kStripRows; ++i) values[i] = Scalar::of(*strip.call, Real(inputs[i])...);
    return values;
  }
};

// A paired value has one column for each two of the product's. It lies in the even lanes, so a
// value's even columns are already in place, and this brings the odd ones beside them.
struct Odd : Callbacks {
  using Callbacks::Callbacks;

  template <class Accumulators>
  TSR_DEVICE Fragment visit(Accumulators const&, int, int, int, Fragment values) {
#pragma unroll
    for (int i = 0; i < kStripRows; ++i) values[i] = shuffle_xor(values[i], 1);
    return values;
  }
};

// The callbacks of a node that knows how wide its values are.
template <bool Paired>
struct Placed : Callbacks {
  using Callbacks::Callbacks;
  static constexpr int kStepWidth = kStepColumns >> Paired;

  TSR_DEVICE int column(int step) const { return strip.column(step) >> Paired; }

  // How many of the thread's entries exist.
  TSR_DEVICE int rows(int step) const { return Paired && threadIdx.x % 2 ? 0 : strip.rows(step); }

  template <class T>
  TSR_DEVICE T* address(Matrix const& x) const {
    return tsr::address<T>(x, strip.call->batch, strip.batch, strip.row, column(0));
  }
};

template <bool Paired, bool IsRow>
struct Position : Placed<Paired> {
  using Placed<Paired>::Placed;

  template <class Accumulators>
  TSR_DEVICE Fragment visit(Accumulators const&, int, int, int step) {
    // Without `opaque`, all 16 rows would be kept in registers from step to step.
    Real const first = IsRow ? opaque(this->strip.row) : this->column(step);
    Fragment values;
#pragma unroll
    for (int i = 0; i < kStripRows; ++i) values[i] = IsRow ? first + i : first;
    return values;
  }
};

// A scalar, row, column or matrix: its strides say which, so one build serves them all.
template <int Index, bool Paired>
struct LoadOperand : Placed<Paired> {
  using Placed<Paired>::Placed;
  using Placed<Paired>::kStepWidth;
  using Callbacks::strip;
  Real const* first;
  Real ahead;  // a scalar, or a row's value for the next step
  Fragment values;

  TSR_DEVICE Matrix const& source() const { return strip.call->operands[Index]; }

  TSR_DEVICE void begin() {
    first = this->template address<Real const>(source()), ahead = source().value;
    strip.look_ahead(ahead, first, source(), 0, kStepWidth);
  }

  TSR_DEVICE void begin_loop(int, int step) {
    if (source().row_stride) {
      values = strip.load(first, source(), step, kStepWidth);
    } else {
      Real const own = ahead;
      strip.look_ahead(ahead, first, source(), step + 1, kStepWidth);
      values.fill(own);  // last, or else both sides of that branch would fill it
    }
  }

  template <class Accumulators>
  TSR_DEVICE Fragment visit(Accumulators const&, int, int, int) {
    return values;
  }
};

// CUTLASS passes only Real from node to node. So an operand that Real would round travels as 32-bit
// words, each in the low bits of a Real, and the chain that uses it joins them with `from_words`.
template <int Index, bool Paired, class T, int Word>
struct LoadWord : Placed<Paired> {
  using Placed<Paired>::Placed;
  T const* first;

  TSR_DEVICE Matrix const& source() const { return this->strip.call->operands[Index]; }

  TSR_DEVICE void begin() { first = this->template address<T const>(source()); }

  template <class Accumulators>
  TSR_DEVICE Fragment visit(Accumulators const&, int, int, int step) {
    T const* from = first + step * this->kStepWidth * source().column_stride;
    int const rows = this->rows(step);
    Fragment values;
#pragma unroll
    for (int i = 0; i < kStripRows; ++i, from += source().row_stride) {
      int const word = i < rows ? reinterpret_cast<int const*>(from)[Word] : 0;
      values[i] = sizeof(Real) == 8 ? Real(__hiloint2double(0, word)) : Real(__int_as_float(word));
    }
    return values;
  }
};

template <class T>
TSR_DEVICE T from_words(Real low, Real high = 0) {
  auto word = [](Real x) { return sizeof(Real) == 8 ? __double2loint(x) : __float_as_int(x); };
  double const both = __hiloint2double(word(high), word(low));
  if constexpr (cute::is_same_v<T, double>) return both;
  if constexpr (cute::is_same_v<T, int64_t>) return __double_as_longlong(both);
  if constexpr (cute::is_same_v<T, int32_t>) return word(low);
}

// Stores its first input in the result, or in extra output `Index`. Any other inputs only order it.
template <int Index = -1, bool Paired = false>
struct Store : Placed<Paired> {
  using Placed<Paired>::Placed;
  using Callbacks::strip;
  using T = cute::conditional_t<(Index < 0), Stored, Real>;
  T* first;

  TSR_DEVICE Matrix const& target() const {
    return Index < 0 ? strip.call->out : strip.call->outputs[Index];
  }

  TSR_DEVICE void begin() { first = this->template address<T>(target()); }

  template <class Accumulators, class... Others>
  TSR_DEVICE Fragment visit(Accumulators const&, int, int, int step, Fragment const& values,
                            Others const&...) {
    T* to = first + step * this->kStepWidth * target().column_stride;
    int const rows = this->rows(step);
#pragma unroll
    for (int i = 0; i < kStripRows; ++i) {
      // Marked as streaming, so that it does not push the operands out of L2.
      if (i < rows) __stcs(to, T(values[i])), to += target().row_stride;
    }
    return values;
  }
};

enum class Per { kTile, kRow, kColumn };

// Reduces each step into slots of its own, so the order depends on no kernel's blocks. Recovery
// overwrites the slots of its tiles, and the final reduction combines them. They lie as
// [matrix][strip][step] per tile, [matrix][step][row] per row, and [matrix][strip][column] per
// column.
template <int Index, bool Paired, class Reduction, Per Scope>
struct Reduce : Placed<Paired> {
  using Placed<Paired>::Placed;
  using Callbacks::strip;
  using Partial = typename Reduction::template Partial<Real>;
  using Run = Real[kStripRows];
  static constexpr int kLanes = Scope == Per::kTile ? 32 : Scope == Per::kRow ? 2 : 1;
  Partial* slots;  // of the next step, for lane 0

  TSR_DEVICE void begin() {
    Call const& call = *strip.call;
    int64_t const strips = blocks_of(call.m, kStripRows), steps = blocks_of(call.n, kStepColumns);
    int64_t const own_strip = strip.batch * strips + unsigned(strip.row) / kStripRows;
    int const first_step = unsigned(strip.first_column) / kStepColumns;
    slots = static_cast<Partial*>(call.outputs[Index].data);
    if constexpr (Scope == Per::kTile) slots += own_strip * steps + first_step;
    if constexpr (Scope == Per::kRow)
      slots += (strip.batch * steps + first_step) * call.m + strip.row;
    if constexpr (Scope == Per::kColumn)
      slots += own_strip * (call.n >> Paired) + (strip.first_column >> Paired);
  }

  // From a column in each lane to half a row: lane i has row i % 16. Through shared memory that
  // takes 20 instructions, where shuffles would take 80. Runs of four are permuted against bank
  // conflicts.
  TSR_DEVICE void transpose(Run& values) const {
    constexpr int kWords = sizeof(Real) / sizeof(float);
    auto& words = reinterpret_cast<float (&)[kStripRows][kWords]>(values);
    auto place = [](unsigned row, unsigned column) {
      return row * kStepColumns + (column ^ row % 8 * 4);
    };
    unsigned const lane = own_lane(), half_row = place(lane % kStripRows, lane & kStripRows);
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kStripRows; ++i) strip.scratch[place(i, lane)] = words[i][word];
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kStripRows; i += 4) {
        float4 const x = *reinterpret_cast<float4 const*>(strip.scratch + (half_row ^ i));
        words[i][word] = x.x, words[i + 1][word] = x.y;
        words[i + 2][word] = x.z, words[i + 3][word] = x.w;
      }
    }
  }

  template <class Accumulators>
  TSR_DEVICE Fragment visit(Accumulators const&, int, int, int step, Fragment const& values) {
    int const rows = this->rows(step), lane = own_lane();
    Run run;
#pragma unroll
    for (int i = 0; i < kStripRows; ++i) run[i] = i < rows ? values[i] : Real(Reduction::kNeutral);
    if constexpr (Scope == Per::kRow) transpose(run);

    Partial result;
    if constexpr (!reductions::kIsIndexed<Reduction>) {
      result = Reduction::of(run, reductions::LaneGroup<kLanes>());
    } else if constexpr (Scope == Per::kRow) {
      int const first = strip.first_column + step * kStepColumns + lane / kStripRows * kStripRows;
      result = Reduction::of(run, first, reductions::LaneGroup<kLanes>());
      result.index >>= Paired;
    } else {
      result = Reduction::of(run, strip.row, reductions::LaneGroup<kLanes>());
    }

    if constexpr (Scope == Per::kTile) {
      if (lane == 0) *slots = result;
      ++slots;
    } else if constexpr (Scope == Per::kRow) {
      int const m = strip.call->m;
      if (lane < (strip.whole ? kStripRows : min(kStripRows, m - strip.row))) slots[lane] = result;
      slots += m;
    } else {
      if (rows) slots[lane >> Paired] = result;
      slots += this->kStepWidth;
    }
    return values;
  }
};

}  // namespace tsr
