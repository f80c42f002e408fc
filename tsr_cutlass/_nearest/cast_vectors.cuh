// Centres and scales the vectors, rounds them to FP16, and measures what that changed: see
// bound.py. It works in FP64, so no size of float32 overflows and its own rounding does not matter.
#pragma once

#include "vectors.cuh"

namespace tsr::nearest {

// NaN for a vector that ranks last. For the cosine, it is what gives the vector a norm of one.
TSR_DEVICE double factor_of(int metric, double squares) {
  if (!isfinite(squares) || metric == kCosine && squares == 0) return NAN;
  return metric == kCosine ? rsqrt(squares) : 1;
}

TSR_DEVICE double squares_of(Vectors const& x, int row) {
  double squares = 0;
  for_fours(x, row, x.width, [&](int, auto const& four) {
    for (double value : four.values) squares += value * value;
  });
  return sum_over_sharers(squares);
}

// Of the lanes' values that are not NaN, or zero.
TSR_DEVICE double median_in_warp(double x) {
  int const count = __popc(__ballot_sync(kWholeWarp, x == x));
  int below = 0;
#pragma unroll 4
  for (int lane = 0; lane < 32; ++lane) {
    double const other = __shfl_sync(kWholeWarp, x, lane);
    below += other < x || other == x && lane < threadIdx.x % 32;
  }
  unsigned const holder = __ballot_sync(kWholeWarp, x == x && below == count / 2);
  return holder ? __shfl_sync(kWholeWarp, x, __ffs(holder) - 1) : 0;
}

TSR_DEVICE int sampled_row(Side const& points, int sample) {
  return (2 * sample + 1) * int64_t(points.rows) / (2 * kSamples);
}

// Eight lanes take each sample, and then a warp takes each column. Medians are not moved by a few
// wild points.
TSR_DEVICE void find_centre(SearchParams const& p) {
  static_assert(kSamples == 32 && kCastThreads == kSamples * kSharers);
  __shared__ double factors[kSamples];
  Vectors const x(p.points.source, p.width);
  begin_kernel();
  int const own = threadIdx.x / kSharers, lane = threadIdx.x % 32;
  double const factor = factor_of(p.metric, squares_of(x, sampled_row(p.points, own)));
  if (threadIdx.x % kSharers == 0) factors[own] = factor;
  __syncthreads();
  int const column = (blockIdx.x * kCastThreads + threadIdx.x) / 32;
  double const centre = median_in_warp(x.at(sampled_row(p.points, lane), column) * factors[lane]);
  if (lane == 0) p.centre[column] = centre;
}

TSR_DEVICE void find_scale(SearchParams const& p) {
  __shared__ double norms[kSamples];
  Vectors const x(p.points.source, p.width);
  begin_kernel();
  int const own = threadIdx.x / kSharers, row = sampled_row(p.points, own);
  double const factor = factor_of(p.metric, squares_of(x, row));
  double squares = 0;
  for_fours(x, row, x.width, [&](int column, auto const& four) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      double const centred = four.values[i] * factor - p.centre[column + i];
      squares += centred * centred;
    }
  });
  squares = sum_over_sharers(squares);
  if (threadIdx.x % kSharers == 0) norms[own] = squares > 0 ? sqrt(squares) : NAN;
  __syncthreads();
  double const usual = median_in_warp(norms[threadIdx.x % 32]);
  if (threadIdx.x == 0) *p.scale = usual > 0 ? kUsualNorm / usual : 1;
}

template <bool AreQueries>
TSR_DEVICE void cast(SearchParams const& p) {
  Side const& side = AreQueries ? p.queries : p.points;
  Vectors const x(side.source, p.width);
  int const row = blockIdx.x * (kCastThreads / kSharers) + threadIdx.x / kSharers;
  int const read = min(row, side.rows - 1);  // the points' biases are padded to whole tiles
  bool const is_centred = !AreQueries || p.metric != kInnerProduct;
  begin_kernel();
  if (AreQueries && row == 0 && threadIdx.x == 0) *p.doubtful_count = 0;

  // The order of inner products does not change with a query's size, so each gets the usual norm.
  double const raw = p.metric == kCosine || !is_centred ? squares_of(x, read) : 1;
  double factor = factor_of(p.metric, raw);
  double const scale = is_centred ? *p.scale : raw > 0 ? kUsualNorm * rsqrt(raw) : 0;
  double squares = 0, errors = 0, along_centre = 0;
  __half* const to = static_cast<__half*>(side.halves) + int64_t(row) * p.pitch;
  for_fours(x, read, p.pitch, [&](int column, auto const& four) {
    auto const centre = *reinterpret_cast<Packed<double, 4> const*>(p.centre + column);
    Packed<__half, 4> rounded;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      double const value = four.values[i], term = value * centre.values[i];
      double const own = (is_centred ? value * factor - centre.values[i] : value) * scale;
      // This also turns NaN into a number, so a vector that ranks last has a finite product.
      rounded.values[i] = __float2half(fmaxf(fminf(float(own), kHalfMax), -kHalfMax));
      double const error = own - __half2float(rounded.values[i]);
      squares += own * own, errors += error * error;
      if (AreQueries) along_centre += term + kDotRounding * fabs(term);
    }
    if (row < side.rows) *reinterpret_cast<Packed<__half, 4>*>(to + column) = rounded;
  });
  squares = sum_over_sharers(squares), errors = sum_over_sharers(errors);
  if (AreQueries && !is_centred) along_centre = sum_over_sharers(along_centre);
  if (threadIdx.x % kSharers) return;

  if (row >= side.rows || !isfinite(squares)) factor = NAN;
  // (n + e)^2, without the roots.
  double const bounded = (1 + kBalance) * squares + (1 + 1 / kBalance) * errors;
  double const slack = (p.growth * bounded + errors / (2 * kBalance)) * kSurplus + kLeastSlack;
  double const half = p.metric == kInnerProduct ? 0 : squares / 2;
  side.factors[row] = factor;
  if (AreQueries) {
    if (row >= side.rows) return;
    double const slope = is_centred ? scale * scale : scale * *p.scale;
    p.thresholds[row] = {slope, slack - half + (is_centred ? 0 : slope * along_centre)};
  } else {
    double const bias = fmax(fmin(half - slack, kLargestScore), -kLargestScore);
    p.biases[row] = isnan(factor) ? float(kLast) : __double2float_rd(bias);
  }
}

}  // namespace tsr::nearest
