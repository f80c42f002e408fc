// Scores every tile, chooses an engine for each one that is not accepted, and writes their lists.
// numpy_stages.py has the same arithmetic in true units.
#pragma once

#include <cub/block/block_scan.cuh>

#include "tolerance.cuh"

namespace tsr::scoring {

// A block takes kScoreSide squared tiles. Each warp takes two by two of them, over one part of K.
constexpr int kParts = 4;
constexpr int kPairs = kScoreSide / 2;
static_assert(kScoreThreads == 32 * kParts * kPairs * kPairs);

// Sums over k, in the panels' units.
enum Sum {
  kVariance,
  kPeak,
  kSize,
  kSquares,
  kMagnitudes,
  kLost,
  kRowSquares,
  kColumnSquares,
  kSums
};

// The same fields, in the same order, as epilogues.TileStats.
struct TileStats {
  double norm, a_norm, b_norm, error, rounding, dominant, drift, products, narrowing, output;
  double entries, row, column, batch;
};

struct Verdict {
  double score;
  bool accepted;  // every test is written so that NaN fails it
};

struct ByError {
  static TSR_DEVICE Verdict judge(Call const& call, TileStats const& tile) {
    bool const within = tile.error * (1 + call.tau) <= budget(call, tile.norm, tile.entries);
    return {tile.error == 0 ? 0 : tile.error / tile.norm, isfinite(tile.norm) && within};
  }
};

struct ByInstability {
  static TSR_DEVICE Verdict judge(Call const& call, TileStats const& tile) {
    double const panels = fabs(call.alpha) * tile.a_norm * tile.b_norm;
    double const score = panels == 0 ? 1 : panels / tile.norm;
    return {score, isfinite(tile.norm) && score <= call.tau};
  }
};

struct Shared {
  float sums[kParts][kScoreSide * kScoreSide][kSums];
  float underflow[2][kScoreSide];
  bool last;
};

// The most that the split's subnormals lose in one column of a panel. One warp computes it.
TSR_DEVICE float underflow_of(Call const& call, Operand const& x, int panel) {
  float sum = 0;
#pragma unroll
  for (int row = 0; row < kTile; row += 32) {
    int64_t const i = int64_t(panel) * kTile + row + threadIdx.x % 32;
    float const root = call.has_first_pass ? root_for(x.maxima[i], kScaledExponent) : x.roots[i];
    float const weight = weight_of(root, x.units[panel]);
    sum += weight * weight;
  }
  return float(kSplitStep) * sqrtf(warp_sum(sum));
}

TSR_DEVICE float quick_root(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TSR_DEVICE void sum_over_k(Shared& shared, Call const& call, Tile first) {
  int const warp = threadIdx.x / 32, lane = threadIdx.x % 32, part = warp % kParts;
  int const i0 = warp / kParts / kPairs * 2, j0 = warp / kParts % kPairs * 2;
  auto panel = [&](Operand const& x, int number) {
    return panel_of(call, x, first.batch, min(number, x.panels - 1));
  };
  if (warp < 2 * kScoreSide) {
    int const side = warp / kScoreSide, i = warp % kScoreSide;
    Operand const& x = side ? call.b : call.a;
    float const lost = underflow_of(call, x, panel(x, (side ? first.column : first.row) + i));
    if (lane == 0) shared.underflow[side][i] = lost;
  }
  __syncthreads();

  float4 const *rows[2], *columns[2];
  float lost_a[2], lost_b[2], sums[2][2][kSums] = {};
  for (int i = 0; i < 2; ++i) {
    rows[i] = call.a.stats + int64_t(panel(call.a, first.row + i0 + i)) * call.k;
    columns[i] = call.b.stats + int64_t(panel(call.b, first.column + j0 + i)) * call.k;
    lost_a[i] = shared.underflow[0][i0 + i], lost_b[i] = shared.underflow[1][j0 + i];
  }
#pragma unroll 2
  for (int k = part * 32 + lane; k < call.k; k += kParts * 32) {
    float4 const as[2] = {rows[0][k], rows[1][k]}, bs[2] = {columns[0][k], columns[1][k]};
#pragma unroll
    for (int ij = 0; ij < 4; ++ij) {
      float4 const a = as[ij / 2], b = bs[ij % 2];
      float const root_a = quick_root(a.x), root_b = quick_root(b.x);
      float* sum = sums[ij / 2][ij % 2];
      sum[kVariance] += a.y * b.x + a.x * b.y;
      sum[kPeak] += a.z * b.x + a.x * b.z;
      sum[kSize] += root_a * root_b;
      sum[kSquares] += a.x * b.x;
      sum[kMagnitudes] += a.w * b.w;
      sum[kLost] += fminf(root_a, lost_a[ij / 2]) * root_b + root_a * fminf(root_b, lost_b[ij % 2]);
      sum[kRowSquares] += a.x, sum[kColumnSquares] += b.x;
    }
  }
#pragma unroll
  for (int n = 0; n < 4 * kSums; ++n) {
    int const i = n / kSums / 2, j = n / kSums % 2;
    float const total = warp_sum(sums[i][j][n % kSums]);
    if (lane == 0) shared.sums[part][(i0 + i) * kScoreSide + j0 + j][n % kSums] = total;
  }
  __syncthreads();
}

TSR_DEVICE TileStats tile_stats(Call const& call, Tile tile, double const (&sum)[kSums],
                                double scale_a, double scale_b) {
  Norms const norms(call, tile);
  double const alpha = fabs(call.alpha), unit = alpha * scale_a * scale_b, size = unit * sum[kSize];
  double const loss = kTruncation * blocks_of(min(call.k, kSegment), kMmaDepth);
  TileStats t;
  t.norm = norms.result, t.entries = entries_of(call, tile);
  t.a_norm = scale_a * sqrt(sum[kRowSquares]), t.b_norm = scale_b * sqrt(sum[kColumnSquares]);
  t.rounding = unit * sqrt(sum[kVariance]);
  t.dominant = unit * sqrt(sum[kPeak]) * kDominantSigmas;
  t.drift = alpha * loss * sqrt(double(blocks_of(call.k, kSegment))) * norms.checkpoints;
  t.products = loss * size / 2;
  t.narrowing = call.wide ? kNarrowing * size : 0;
  t.output = kOutputRounding * (alpha * norms.checkpoints + t.norm);
  if (!call.wide && size > 0) t.output += kSubnormal * fmax(alpha, 1.) * sqrt(t.entries);
  t.error = t.rounding + t.dominant + t.drift + t.products + t.narrowing + t.output;
  t.row = tile.row, t.column = tile.column, t.batch = tile.batch;
  return t;
}

template <class Judge>
TSR_DEVICE void score_tile(Call const& call, Tile tile, double const (&sum)[kSums]) {
  int const index = index_of(call, tile);
  int const panel_a = panel_of(call, call.a, tile.batch, tile.row);
  int const panel_b = panel_of(call, call.b, tile.batch, tile.column);
  double const root_a = call.a.units[panel_a], root_b = call.b.units[panel_b];
  double const size = fabs(call.alpha) * root_a * root_a * root_b * root_b * sum[kSize];
  Verdict verdict = {nan(""), false};
  double least_norm = 0;
  if (call.has_first_pass) {
    TileStats const stats = tile_stats(call, tile, sum, root_a * root_a, root_b * root_b);
    verdict = Judge::judge(call, stats);
    verdict.accepted = (verdict.accepted || isinf(call.tau)) && (isfinite(size) || !call.wide);
    least_norm = fmax(stats.norm - stats.error, 0.);
  }

  double const least_size = fmax(sqrt(sum[kSquares]), sum[kMagnitudes] / kTile);
  bool const can_split =
      call.may_split && isfinite(sum[kSize]) && sum[kLost] <= kSplitUnderflow * least_size;
  int engine = can_split ? kSplitEngine : call.wide ? kFp64Engine : kFp32Engine;
  if (call.may_use_fp64 &&
      !meets(call, engine, with_c(call, size, least_norm), least_norm, entries_of(call, tile))) {
    engine = kFp64Engine;
  }
  if (verdict.accepted) engine = kFp16Engine;

  call.scores[index] = verdict.score, call.sizes[index] = size, call.engines[index] = engine;
  if (engine != kFp16Engine) call.counters->flagged = 1;
  if (engine == kSplitEngine) call.a.needed[panel_a] = call.b.needed[panel_b] = 1;
}

// One block compacts the flagged tiles in raster order. Each thread takes one run of that order.
TSR_DEVICE void write_lists(Call const& call) {
  using Scan = cub::BlockScan<int, kScoreThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage[kShortEngine];
  int const run = blocks_of(call.tiles, kScoreThreads), start = threadIdx.x * run;
  auto for_each_tile = [&](auto act) {
#pragma unroll 4
    for (int turn = start; turn < min(start + run, call.tiles); ++turn) {
      int const index = index_of(call, rasterize(turn, call.a.panels, call.b.panels, kListBand));
      int const engine = __ldcg(call.engines + index);
#pragma unroll
      for (int e = kSplitEngine; e < kShortEngine; ++e) {
        if (e == engine) act(e, index);
      }
    }
  };
  int places[kShortEngine] = {}, before = 0;
  for_each_tile([&](int engine, int) { ++places[engine]; });
#pragma unroll
  for (int engine = kSplitEngine; engine < kShortEngine; ++engine) {
    int total;
    Scan(storage[engine]).ExclusiveSum(places[engine], places[engine], total);
    places[engine] += before, before += total;
    if (threadIdx.x == 0) call.counters->listed[engine] = total;
  }
  for_each_tile([&](int engine, int index) { call.lists[places[engine]++] = index; });
}

template <class Judge>
TSR_DEVICE void score(Call const& call) {
  __shared__ Shared shared;
  admit_next_kernel();
  // The first pass admits this kernel only after the cast has ended, so the sums over k can run on
  // the SMs that its last wave leaves idle.
  if (!call.has_first_pass) await_previous_kernel();
  Tile tile = tile_at(blockIdx.x, blocks_of(call.a.panels, kScoreSide),
                      blocks_of(call.b.panels, kScoreSide));
  tile.row *= kScoreSide, tile.column *= kScoreSide;
  sum_over_k(shared, call, tile);
  await_previous_kernel();

  int const t = threadIdx.x;
  tile.row += t / kScoreSide, tile.column += t % kScoreSide;
  if (t < kScoreSide * kScoreSide && tile.row < call.a.panels && tile.column < call.b.panels) {
    double sum[kSums] = {};
    for (int n = 0; n < kParts * kSums; ++n) sum[n % kSums] += shared.sums[n / kSums][t][n % kSums];
    score_tile<Judge>(call, tile, sum);
    __threadfence();
  }
  __syncthreads();
  if (t == 0) {
    shared.last = atomicAdd(&call.counters->scored, 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (shared.last && __ldcg(&call.counters->flagged)) write_lists(call);
}

}  // namespace tsr::scoring
