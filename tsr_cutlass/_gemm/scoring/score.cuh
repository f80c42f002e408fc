// Scores every tile, and chooses an engine for each one that is not accepted. docs/design/bound.md
// derives the terms, and reference/scoring.py has the same arithmetic without the scales.
#pragma once

#include "summary.cuh"
#include "tolerance.cuh"

namespace tsr::scoring {

// The same fields, in the same order, as epilogues.TileStats.
struct TileStats {
  double norm, a_norm, b_norm, error;
  double rounding, dominant, drift, products, underflow, narrowing, output;
  double entries, row, column, batch;
};

struct Verdict {
  double score;
  bool accepted;  // every test is written so that NaN fails it
};

struct ByError {
  static TSR_DEVICE Verdict judge(ScoreParams const& params, TileStats const& tile) {
    bool const within =
        tile.error * (1 + params.tolerance.tau) <= budget(params, tile.norm, tile.entries);
    bool const in_range =
        tile.norm + tile.error <= (params.tolerance.rounds_to_fp32 ? FLT_MAX : DBL_MAX);
    return {tile.error == 0 ? 0 : tile.error / tile.norm, in_range && within};
  }
};

struct ByInstability {
  static TSR_DEVICE Verdict judge(ScoreParams const& params, TileStats const& tile) {
    double const panels = fabs(params.alpha) * tile.a_norm * tile.b_norm;
    double const score = panels == 0 ? 1 : panels / tile.norm;
    return {score, isfinite(tile.norm) && score <= params.tolerance.tau};
  }
};

// What the cast has recorded of one of a tile's panels.
struct Panel {
  int number;
  float unit;
  int commonest;

  TSR_DEVICE Panel(Product const& params, Operand const& x, int batch, int place)
      : number(panel_of(params, x, batch, place)),
        unit(x.units[number]),
        commonest(is_fused(x) ? 1 : x.infos[number].commonest) {}  // see `largest_group`
};

// What the first pass has recorded of a tile. kScoreLanes neighbouring lanes sum it together.
struct Recorded {
  Chunk total = {};
  float2 squares;
  float largest;  // of the result's, among stacked matrices
  bool share_a_key = false, needs_check = false;

  // If `reads` is false, it takes harmless constants instead of reading the first pass's results.
  TSR_DEVICE Recorded(ScoreParams const& params, Tile tile, Panel a, Panel b, bool reads) {
    int const lane = threadIdx.x % kScoreLanes, index = index_of(params, tile);
    Summary of_a = {}, of_b = {};
    if (auto const* summaries = static_cast<Summary const*>(params.sums.summaries);
        summaries && reads)
      of_a = summaries[a.number], of_b = summaries[params.a.matrices * params.a.panels + b.number];
    unsigned const cleared = reads && params.cleared ? params.cleared[index] : 0;
    if (reads) share_a_key = params.sums.share_a_key[index];
    Chunk const* chunks =
        reinterpret_cast<Chunk const*>(params.sums.data) + int64_t(index) * params.sums.chunks;
    // With fused conversion, each strip of the long operand has a chunk.
    bool const fused = is_fused(params.a) || is_fused(params.b);
    int const length =
        is_fused(params.a) ? extent(params.m, tile.row) : extent(params.n, tile.column);
    int const count = !reads ? 0 : fused ? blocks_of(length, kStripRows) : params.sums.chunks;
    if (lane < count) total = chunks[lane];
    squares = recorded_squares<kScoreLanes>(params, tile, lane, reads && !fused);
#pragma unroll 2
    for (int i = lane + kScoreLanes; i < count; i += kScoreLanes) {
      Chunk const chunk = chunks[i];
#pragma unroll
      for (int n = 0; n < kSums; ++n) total.sums[n] += chunk.sums[n];
    }
    auto add_lanes = [&](float& x) {

#pragma unroll
      for (int lanes = 1; lanes < kScoreLanes; lanes *= 2) x += shuffle_xor(x, lanes);
      if (!reads) x = 1;
    };
    add_lanes(squares.x), add_lanes(squares.y);
#pragma unroll
    for (float& sum : total.sums) add_lanes(sum);
    if (fused) squares = {total.sums[kResultSquares], total.sums[kCheckpointSquares]};
    unsigned const strips = (1 << blocks_of(extent(params.m, tile.row), kStripRows)) - 1;
    unsigned const steps =
        0x01010101 >> 8 * (kStepsAcross - blocks_of(extent(params.n, tile.column), kStepColumns));
    needs_check = !samples_clear(of_a, of_b, params.k) && cleared != strips * steps;
    largest = squares.x;
    if (params.stacked_rows) take_worst_matrix(params, tile, reads);
  }

  // The least result and the largest checkpoints. The cast has done likewise for the statistics.
  TSR_DEVICE void take_worst_matrix(ScoreParams const& params, Tile tile, bool reads) {
    int const matrices = reads ? extent(params.m, tile.row) / params.stacked_rows : 0;
    auto include = [&](float least, float most, float checkpoints) {
      squares = {fminf(squares.x, least), maximum(squares.y, checkpoints)};
      largest = maximum(largest, most);
    };
    if (reads) squares.y = largest = 0;
    for (int i = threadIdx.x % kScoreLanes; i < matrices; i += kScoreLanes) {
      float2 const own = stacked_squares(params, tile, params.stacked_rows, i);
      include(own.x, own.x, own.y);
    }
    for (int lanes = 1; lanes < kScoreLanes; lanes *= 2) {
      auto other = [&](float x) { return shuffle_xor(x, lanes); };
      include(other(squares.x), other(largest), other(squares.y));
    }
  }
};

// `size` becomes a bound on the tile's norm in |alpha|*|A|*|B|.
TSR_DEVICE TileStats tile_stats(ScoreParams const& params, Tile tile, Panel a, Panel b,
                                Recorded const& recorded, double& size) {
  auto const& sum = recorded.total.sums;
  Norms const norms(params, recorded.squares, a.unit, b.unit);
  double const scale_a = double(a.unit) * a.unit, scale_b = double(b.unit) * b.unit;
  // A row and a column with one key err together, which can double their entry's variance. Rows
  // that share a key err as one row of their joint size would.
  float const together = recorded.share_a_key ? 2 : 1, variance = together * sum[kVariance];
  float const peak = together * (a.commonest * sum[kRowPeak] + b.commonest * sum[kColumnPeak]);
  double const alpha = fabs(params.alpha), unit = alpha * scale_a * scale_b;
  // With fused conversion nothing sums Z, so Cauchy-Schwarz bounds both of its uses.
  bool const fused = is_fused(params.a) || is_fused(params.b);
  double const excess = double(params.k) * sum[kSquares] - double(sum[kSize]) * sum[kSize];
  double const spread = unit * sqrt(fmax(excess, 0.));
  size = fused ? spread : unit * sum[kSize];
  TileStats t;
  t.norm = norms.result, t.entries = entries_of(params, tile);
  double largest = t.norm;
  if (params.stacked_rows) {
    largest = Norms(params, {recorded.largest, 0}, a.unit, b.unit).result;
    t.entries = params.stacked_rows * extent(params.n, tile.column);
  }
  t.a_norm = scale_a * sqrtf(sum[kRowSquares]), t.b_norm = scale_b * sqrtf(sum[kColumnSquares]);
  t.rounding = unit * sqrtf(variance);
  t.dominant = unit * sqrtf(fminf(peak, variance)) * kDominantSigmas;
  t.drift = alpha * params.drift * norms.checkpoints;
  double const reach = fused ? kWorstReach * size : kMeanReach * size + kReachDeviation * spread;
  t.products = params.loss * fmin(size / 2, reach);
  t.underflow = unit * sum[kLost];
  t.narrowing = params.tolerance.wide ? kNarrowing * size : 0;
  t.output = kOutputRounding * (alpha * sqrtf(params.pieces) * norms.checkpoints + largest);
  if (!params.tolerance.wide && size > 0)
    t.output += kSubnormal * fmax(alpha, 1.) * sqrt(t.entries);
  double const truncation = t.drift + t.products;
  t.error = hypot(t.rounding, truncation) + t.dominant + t.underflow + t.narrowing + t.output;
  if (params.stacked_rows && largest + t.error > FLT_MAX) t.error = INFINITY;
  t.row = tile.row, t.column = tile.column, t.batch = tile.batch;
  return t;
}

// The cheapest allowed engine that copes with the hazards, and meets the tolerance if the call
// insists on that.
TSR_DEVICE int choose_engine(ScoreParams const& params, unsigned hazards, double size, double norm,
                             double entries) {
#pragma unroll
  for (int engine = kFp16Engine + 1; engine < kEngines; ++engine) {
    if (!(params.allowed.engines >> engine & 1) || hazards & ~row_of(engine).copes_with) continue;
    if (!params.allowed.insists || meets(params, engine, size, norm, entries)) return engine;
  }
  return params.allowed.last_resort;
}

// Scores one block's tiles, and calls flag() if some need more work. Cold instruction fetches would
// take most of its time. So with `warms_up` it first runs on dummy values, while the first pass is
// still running.
template <class Judge, class Flag>
TSR_DEVICE void score(ScoreParams const& params, int item, bool warms_up, Flag flag) {
  int const thread = item * kScoreThreads + threadIdx.x;
  int const index = min(thread / kScoreLanes, params.tiles - 1);
  Tile const tile = tile_at(params, index);
  Panel const a(params, params.a, tile.batch, tile.row),
      b(params, params.b, tile.batch, tile.column);
  bool const mirrored = is_mirrored(params, tile.row, tile.column);
  bool const skipped = skips_first_pass(params.skip_pass);

#pragma unroll 1
  for (int warming_up = warp_uniform(warms_up); warming_up >= 0;
       warming_up = warp_uniform(warming_up) - 1) {
    if (!warming_up) pdl_wait();
    bool const finite =
        warming_up || !(params.a.infos[a.number].not_finite | params.b.infos[b.number].not_finite);
    Recorded const recorded(params, tile, a, b, !warming_up && !skipped && !mirrored);
    double size;
    TileStats const stats = tile_stats(params, tile, a, b, recorded, size);
    Verdict verdict = Judge::judge(params, stats);
    verdict.accepted |= isinf(params.tolerance.tau);
    verdict.accepted &= params.may_accept && (finite || !params.tolerance.wide);
    double const least_norm = fmax(stats.norm - stats.error, 0.);
    if (skipped) verdict = {nan(""), false};
    if (mirrored) verdict = {0, true};

    auto choose = [&](unsigned hazards) {
      return choose_engine(params, hazards | (finite ? 0 : kNotFinite),
                           with_c(params, size, least_norm), least_norm, stats.entries);
    };
    int const engine = verdict.accepted ? kFp16Engine : choose(0);
    int const fallback = choose(kWideRange);
    // The vote keeps the compiler from dropping the arithmetic from the warm-up.
    bool const flags = __any_sync(kWholeWarp, engine != kFp16Engine || recorded.needs_check);
    if (warming_up || thread != index * kScoreLanes) continue;
    params.scores[index] = verdict.score;
    params.engines[index] = engine, params.fallbacks[index] = fallback;
    if (params.needs_check) params.needs_check[index] = recorded.needs_check;
    if (flags && threadIdx.x % 32 == 0) flag();
    if (engine != kFp16Engine && row_of(engine).on_fp16_parts)
      params.a.marks[a.number] = params.b.marks[b.number] = 1;
  }
}

}  // namespace tsr::scoring
