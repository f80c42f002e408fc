// Pilots let a large product skip its first pass when most tiles would be flagged anyway.
//
// A pilot is a block that computes a few entries of the result in FP32, and estimates their tile's
// error bound. A wrong estimate costs only time, since it recovers tiles that did not need it.
#pragma once

#include "cast_rows.cuh"

namespace tsr::casting {

constexpr int kPilotEntries = kPilotSide * kPilotSide;

// The first of a pilot's entries.
struct Site {
  int position, row, column;

  TSR_DEVICE Site(CastParams const& params, int pilot) {
    unsigned const dice = hash(pilot + kSeed);
    position = hash(~dice) % params.batch.size;
    row = dice % (params.m / kPilotSide) * kPilotSide;
    column = hash(dice) % (params.n / kPilotSide) * kPilotSide;
  }
};

// Reads one k of a pilot's rows. Returns their squares, and the variance of their rounding.
TSR_DEVICE float2 read_column(float (&x)[kPilotSide], Matrix const& source, int64_t start, int k) {
  with_type_of(source, [&](auto type) {
    auto const* from =
        static_cast<decltype(type) const*>(source.data) + (start + k * source.column_stride);
#pragma unroll
    for (int i = 0; i < kPilotSide; ++i) x[i] = as_float32(from[i * source.row_stride]);
  });
  float2 squares = {};
#pragma unroll
  for (float value : x) {
    // The variance is the product of the distances to the two neighbours.
    unsigned const bits = __float_as_uint(value), below = bits & ~0u << kDroppedBits;
    float const above = __uint_as_float(below + (1 << kDroppedBits));
    squares.x += value * value, squares.y += (value - __uint_as_float(below)) * (above - value);
  }
  return squares;
}

TSR_DEVICE float addend(CastParams const& params, Site site, int entry) {
  if (!params.c.data) return 0;
  return float(params.beta) * *address<float>(params.c, params.batch, site.position,
                                              site.row + entry / kPilotSide,
                                              site.column + entry % kPilotSide);
}

// X, V and W at one k, of the panel that holds `row`. `Lanes` adjacent lanes share its rows. The
// cast has not stored its statistics yet, so this rounds with a dither of its own.
template <int Lanes>
TSR_DEVICE Column column_of_panel(CastParams const& params, Operand const& x, int position, int row,
                                  int k, int pilot) {
  constexpr int kOwnRows = kTile / Lanes;
  int const first = row / kTile * kTile + threadIdx.x % Lanes * kOwnRows;
  int64_t start = offset_of(x.source, params.batch, position, first, 0);
  unsigned dither = hash(pilot * kThreads + threadIdx.x);
  Column sum = {};
#pragma unroll 1
  for (int i = 0; i < kOwnRows && first + i + kPilotSide <= x.rows; i += kPilotSide) {
    float values[kPilotSide];
    sum.squares += read_column(values, x.source, start + i * x.source.row_stride, k).x;
#pragma unroll
    for (float value : values) {
      unsigned const bits = __float_as_uint(value),
                     added = (dither *= kDitherStep) >> (32 - kDroppedBits);
      float const rest = value - __uint_as_float((bits + added) & ~0u << kDroppedBits);
      float const variance = fabsf(rest) * __uint_as_float(bits & 0x7f800000);
      sum.merge({0, variance, variance});
    }
  }
#pragma unroll
  for (int lanes = 1; lanes < Lanes; lanes *= 2) {
    auto other = [&](float value) { return shuffle_xor(value, lanes); };
    sum.merge({other(sum.squares), other(sum.variance), other(sum.peak)});
  }
  return sum;
}

// Over a few k of a pilot's tile: the variance that its `dominant` term counts, and all of it.
TSR_DEVICE float2 sample_peaks(CastParams const& params, Site site, int pilot) {
  constexpr int kLanes = kThreads / kPilotColumns;
  // The cast has the same quotient. With threadIdx.x, Ampere would keep that and spill it.
  int const k = int64_t(params.k) * (own_thread() / kLanes) / kPilotColumns;
  Column const a = column_of_panel<kLanes>(params, params.a, site.position, site.row, k, pilot);
  Column const b = column_of_panel<kLanes>(params, params.b, site.position, site.column, k, pilot);
  return {a.peak * b.squares + a.squares * b.peak, a.variance * b.squares + a.squares * b.variance};
}

// Run by one block. `scratch` has room for a float per warp and sum.
TSR_DEVICE void run_pilot(CastParams const& params, int pilot, float* scratch) {
  enum { kOwnVariance = kPilotEntries, kOwnSize, kOwnSquares, kTilePeaks, kTileVariance, kOwnSums };
  constexpr int kWarps = kThreads / 32;
  Site const site(params, pilot);
  int64_t const a = offset_of(params.a.source, params.batch, site.position, site.row, 0);
  int64_t const b = offset_of(params.b.source, params.batch, site.position, site.column, 0);
  float sums[kOwnSums] = {};
  float2 const peaks = sample_peaks(params, site, pilot);
  sums[kTilePeaks] = peaks.x, sums[kTileVariance] = peaks.y;
#pragma unroll(kAnyType ? 1 : 2)
  for (int k = threadIdx.x; k < params.k; k += kThreads) {
    float xs[kPilotSide], ys[kPilotSide];
    float2 const x = read_column(xs, params.a.source, a, k),
                 y = read_column(ys, params.b.source, b, k);
#pragma unroll
    for (int n = 0; n < kPilotEntries; ++n) sums[n] += xs[n / kPilotSide] * ys[n % kPilotSide];
    sums[kOwnVariance] += x.y * y.x + x.x * y.y;
    sums[kOwnSize] += sqrtf(x.x * y.x), sums[kOwnSquares] += x.x * y.x;
  }
#pragma unroll
  for (int n = 0; n < kOwnSums; ++n) {
    float const total = warp_sum(sums[n]);
    if (threadIdx.x % 32 == 0) scratch[n * kWarps + threadIdx.x / 32] = total;
  }
  __syncthreads();
  if (threadIdx.x >= 32) return;

  int const n = min(int(threadIdx.x), kOwnSums - 1);
  float total = 0;
  for (int warp = 0; warp < kWarps; ++warp) total += scratch[n * kWarps + warp];
  auto sum = [&](int which) { return __shfl_sync(kWholeWarp, total, which); };
  Pilots const& pilots = params.pilots;
  float const rounding = sqrtf(sum(kOwnVariance)), walk = sqrtf(sum(kOwnSquares));
  float const size = fminf(sum(kOwnSize) * float(kPilotSizeBias), walk * sqrtf(params.k));
  float const truncation = pilots.truncation.drift * walk + pilots.truncation.products * size;
  float const share = sum(kTilePeaks) / sum(kTileVariance);  // NaN where nothing is rounded
  float const error =
      hypotf(rounding, truncation) + float(kDominantSigmas) * rounding * sqrtf(fmaxf(share, 0));

  // All in units of alpha, whose square could underflow.
  float const alpha = float(params.alpha);
  float const value = n < kPilotEntries ? total + addend(params, site, n) / alpha : 0;
  float const allowed = float(pilots.tau) * sqrtf(warp_sum(value * value)) +
                        float(pilots.atol) * kPilotSide / fabsf(alpha);
  if (n == 0) pilots.missed[pilot] = isfinite(error) && error > allowed;
}

// One warp's part of the share of an operand's panels that are finite.
TSR_DEVICE float finite_share(Operand const& x) {
  int const panels = x.matrices * x.panels;
  int finite = 0;
#pragma unroll 2
  for (int panel = threadIdx.x; panel < panels; panel += kThreads)
    finite += !x.infos[panel].not_finite;
  return __fdividef(__reduce_add_sync(kWholeWarp, finite), panels);
}

// One block decides after the cast whether to skip the first pass. Tiles with inf or NaN in their
// panels count as misses.
TSR_DEVICE void judge_pilots(CastParams const& params) {
  __shared__ float2 shares[kThreads / 32];
  int const t = threadIdx.x;
  bool const missed = t < kPilots && params.pilots.missed[t];
  shares[t / 32] = {finite_share(params.a), finite_share(params.b)};
  int const misses = __syncthreads_count(missed);
  if (t != 0) return;
  float2 finite = {};
  for (float2 share : shares) finite.x += share.x, finite.y += share.y;
  *params.pilots.skip_pass = fmaxf(misses, kPilots * (1 - finite.x * finite.y)) >= kMissesToSkip;
}

}  // namespace tsr::casting
