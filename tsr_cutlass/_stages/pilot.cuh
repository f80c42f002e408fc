// Spares a large product its first pass when most tiles would be flagged anyway.
//
// Each pilot computes a few entries of the result in FP32, and estimates the bound that their tile
// would get. A wrong guess only recovers tiles that did not need it.
#pragma once

#include "cast_rows.cuh"
#include "stats.cuh"

namespace tsr::casting {

constexpr int kPilotEntries = kPilotSide * kPilotSide;

// The first of a pilot's entries.
struct Site {
  int position, row, column;

  TSR_DEVICE Site(CastJob const& call, int pilot) {
    unsigned const dice = hash(pilot + kSeed);
    position = hash(~dice) % call.batch.size;
    row = dice % (call.m / kPilotSide) * kPilotSide;
    column = hash(dice) % (call.n / kPilotSide) * kPilotSide;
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

TSR_DEVICE float addend(CastJob const& call, Site site, int entry) {
  if (!call.c.data) return 0;
  return float(call.beta) * *address<float>(call.c, call.batch, site.position,
                                            site.row + entry / kPilotSide,
                                            site.column + entry % kPilotSide);
}

// Run by one block. `scratch` has room for a float per warp and sum.
TSR_DEVICE void fly_pilot(CastJob const& call, float* scratch) {
  enum { kOwnVariance = kPilotEntries, kOwnSize, kOwnSquares, kOwnSums };
  constexpr int kWarps = kThreads / 32;
  Site const site(call, blockIdx.x);
  int64_t const a = offset_of(call.a.source, call.batch, site.position, site.row, 0);
  int64_t const b = offset_of(call.b.source, call.batch, site.position, site.column, 0);
  float sums[kOwnSums] = {};
#pragma unroll(kAnyType ? 1 : 2)
  for (int k = threadIdx.x; k < call.k; k += kThreads) {
    float xs[kPilotSide], ys[kPilotSide];
    float2 const x = read_column(xs, call.a.source, a, k), y = read_column(ys, call.b.source, b, k);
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
  float const alpha = float(call.alpha), walk = sqrtf(sum(kOwnSquares));
  float const value = n < kPilotEntries ? alpha * total + addend(call, site, n) : 0;
  float const size = fminf(sum(kOwnSize) * float(kPilotSizeBias), walk * sqrtf(call.k));
  Pilots const& pilots = call.pilots;
  Estimate const estimate = {
      fabsf(alpha) * sqrtf(sum(kOwnVariance)),
      fabsf(alpha) * (pilots.truncation.drift * walk + pilots.truncation.products * size),
      float(pilots.tau) * sqrtf(warp_sum(value * value)) + float(pilots.atol) * kPilotSide};
  if (n == 0) pilots.estimates[blockIdx.x] = estimate;
}

TSR_DEVICE float finite_share(Operand const& x) {
  int const panels = x.matrices * x.panels;
  int finite = 0;
#pragma unroll 4
  for (int panel = threadIdx.x; panel < panels; panel += kThreads)
    finite += !x.surveys[panel].not_finite;
  return float(finite) / panels;
}

// The share of a tile's variance that its `dominant` term counts, from the cast's statistics at a
// few k. `Lanes` neighbours share the work.
template <int Lanes>
TSR_DEVICE float peak_share(CastJob const& call, Site site) {
  int const panel_a = panel_of(call, call.a, site.position, site.row / kTile);
  int const panel_b = panel_of(call, call.b, site.position, site.column / kTile);
  int const in_a = call.a.surveys[panel_a].commonest, in_b = call.b.surveys[panel_b].commonest;
  float peak = 0, variance = 0;
#pragma unroll
  for (int i = 0; i < kPilotColumns / Lanes; ++i) {
    int const k = int64_t(call.k) * (i * Lanes + threadIdx.x % Lanes) / kPilotColumns;
    float4 const a = unpack_stats(stats_of(call.a, panel_a, call.k)[k]);
    float4 const b = unpack_stats(stats_of(call.b, panel_b, call.k)[k]);
    peak += in_a * a.z * b.x + in_b * a.x * b.z, variance += a.y * b.x + a.x * b.y;
  }
#pragma unroll
  for (int lanes = 1; lanes < Lanes; lanes *= 2) {
    peak += __shfl_xor_sync(kWholeWarp, peak, lanes);
    variance += __shfl_xor_sync(kWholeWarp, variance, lanes);
  }
  return variance > 0 ? fminf(peak / variance, 1) : 0;
}

// One block, after the cast. A tile whose panels hold inf or NaN is never accepted either.
TSR_DEVICE void judge_pilots(CastJob const& call) {
  constexpr int kLanes = kThreads / kPilots;
  __shared__ float2 shares[kThreads / 32];
  int const t = threadIdx.x;
  Site const site(call, t / kLanes);
  begin_kernel();
  auto const [rounding, truncation, allowed] = call.pilots.estimates[t / kLanes];
  float const dominant = float(kDominantSigmas) * rounding * sqrtf(peak_share<kLanes>(call, site));
  float const error = hypotf(rounding, truncation) + dominant;
  shares[t / 32] = {warp_sum(finite_share(call.a)), warp_sum(finite_share(call.b))};
  int const misses = __syncthreads_count(isfinite(error) && error > allowed) / kLanes;
  if (t != 0) return;
  float2 finite = {};
  for (float2 share : shares) finite.x += share.x, finite.y += share.y;
  *call.pilots.hopeless = fmaxf(misses, kPilots * (1 - finite.x * finite.y)) >= kHopelessPilots;
}

}  // namespace tsr::casting
