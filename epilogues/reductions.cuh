// The reductions, named as in NumPy. The visitors and the final reduction share them.
//
// `of(values, across)` reduces an array. `across(x, merge)` merges x over a group of lanes, so that
// each lane gets the reduction of all their arrays. The result is a partial one, which can be
// reduced further. `kNeutral` stands for an entry that does not exist.
#pragma once

#include <climits>
#include <cmath>

#include "operations.cuh"
#include "scales.cuh"

namespace tsr::reductions {

// A partial result of argmax or argmin.
template <class T>
struct alignas(2 * sizeof(T)) Indexed {
  T value;
  int index;
};

using tsr::shuffle_xor;

template <class T>
TSR_DEVICE Indexed<T> shuffle_xor(Indexed<T> x, int flipped) {
  return {shuffle_xor(x.value, flipped), shuffle_xor(x.index, flipped)};
}

// `Size` lanes, which lie evenly over the warp.
template <int Size>
struct LaneGroup {
  template <class T, class Merge>
  TSR_DEVICE T operator()(T x, Merge merge) const {
#pragma unroll
    for (int flipped = 16; flipped >= 32 / Size; flipped /= 2)
      x = merge(x, shuffle_xor(x, flipped));
    return x;
  }
};

template <int Count, int First = 0, class T, int N, class Merge>
TSR_DEVICE T pairwise(T const (&values)[N], Merge merge) {
  if constexpr (Count == 1) {
    return values[First];
  } else {
    return merge(pairwise<Count / 2, First>(values, merge),
                 pairwise<Count - Count / 2, First + Count / 2>(values, merge));
  }
}

// A reduction that is nothing more than its `merge`.
template <class Reduction>
struct Merged {
  template <class T>
  using Partial = T;

  template <class T, int N, class Across>
  static TSR_DEVICE T of(T const (&values)[N], Across across) {
    auto merge = [](T x, T y) { return Reduction::merge(x, y); };
    return across(pairwise<N>(values, merge), merge);
  }
};

struct Sum : Merged<Sum> {
  static constexpr float kNeutral = 0;

  template <class T>
  static TSR_DEVICE T merge(T x, T y) {
    return x + y;
  }
};

struct Max : Merged<Max> {
  static constexpr float kNeutral = -INFINITY;

  template <class T>
  static TSR_DEVICE T merge(T x, T y) {
    return operations::maximum(x, y);
  }
};

struct Min : Merged<Min> {
  static constexpr float kNeutral = INFINITY;

  template <class T>
  static TSR_DEVICE T merge(T x, T y) {
    return operations::minimum(x, y);
  }
};

struct Logsumexp {
  static constexpr float kNeutral = -INFINITY;
  template <class T>
  using Partial = T;

  // The hardware's. Its error grows with -x, but far more slowly than such a term's weight falls.
  static TSR_DEVICE float term(float x) {
    x *= float(M_LOG2E);
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  // The fences keep the terms from being interleaved, which would spill registers.
  static TSR_DEVICE double term(double x) {
    asm volatile("" : "+d"(x));
    x = ::exp(x);
    asm volatile("" : "+d"(x));
    return x;
  }

  template <class T, int N, class Across>
  static TSR_DEVICE T of(T const (&values)[N], Across across) {
    T const largest = Max::of(values, across);
    T const shift = isfinite(largest) ? largest : 0;  // inf - inf would be NaN
    T terms[N];
#pragma unroll
    for (int i = 0; i < N; ++i) terms[i] = term(values[i] - shift);
    return shift + ::log(Sum::of(terms, across));
  }

  template <class T>
  static TSR_DEVICE T merge(T x, T y) {
    T const pair[] = {x, y};
    return of(pair, LaneGroup<1>());
  }
};

// As in NumPy, the first NaN wins, or else the first of the extreme values.
template <class Extreme>
struct Arg {
  static constexpr float kNeutral = Extreme::kNeutral;
  template <class T>
  using Partial = Indexed<T>;

  template <class T>
  static TSR_DEVICE Indexed<T> merge(Indexed<T> x, Indexed<T> y) {
    T const best = Extreme::merge(x.value, y.value);
    auto index = [&](Indexed<T> z) {
      return (z.value == best) | isnan(z.value) ? z.index : INT_MAX;
    };
    return {best, min(index(x), index(y))};
  }

  template <class T, int N, class Across>
  static TSR_DEVICE Indexed<T> of(Indexed<T> const (&partials)[N], Across across) {
    auto merge = [](Indexed<T> x, Indexed<T> y) { return Arg::merge(x, y); };
    return across(pairwise<N>(partials, merge), merge);
  }

  // Of values whose indices count up from `first`. It takes half the instructions of merging them.
  template <class T, int N, class Across>
  static TSR_DEVICE Indexed<T> of(T const (&values)[N], int first, Across across) {
    T const best = Extreme::of(values, LaneGroup<1>());
    // Each match sets a bit of a float, whose exponent then names the first. Multiply-adds run at
    // twice the rate of selections.
    auto find = [&](auto matches) {
      float bits[2] = {};
#pragma unroll
      for (int i = 0; i < N; ++i)
        bits[i % 2] = fmaf(float(matches(values[i])), 1.f / (1 << i), bits[i % 2]);
      return -exponent_of(bits[0] + bits[1]);
    };
    int place = find([&](T x) { return x == best; });
    if (__builtin_expect(isnan(best), false)) place = find([](T x) { return isnan(x); });
    Indexed<T> const own[] = {{best, first + place}};
    return of(own, across);
  }
};

using Argmax = Arg<Max>;
using Argmin = Arg<Min>;

template <class Reduction>
constexpr bool kIsIndexed = false;
template <class Extreme>
constexpr bool kIsIndexed<Arg<Extreme>> = true;

}  // namespace tsr::reductions
