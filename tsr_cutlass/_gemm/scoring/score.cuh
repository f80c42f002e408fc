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
  static TSR_DEVICE Verdict judge(ScoreJob const& call, TileStats const& tile) {
    bool const within =
        tile.error * (1 + call.tolerance.tau) <= budget(call, tile.norm, tile.entries);
    bool const in_range =
        tile.norm + tile.error <= (call.tolerance.rounds_to_fp32 ? FLT_MAX : DBL_MAX);
    return {tile.error == 0 ? 0 : tile.error / tile.norm, in_range && within};
  }
};

struct ByInstability {
  static TSR_DEVICE Verdict judge(ScoreJob const& call, TileStats const& tile) {
    double const panels = fabs(call.alpha) * tile.a_norm * tile.b_norm;
    double const score = panels == 0 ? 1 : panels / tile.norm;
    return {score, isfinite(tile.norm) && score <= call.tolerance.tau};
  }
};

// What the cast has recorded of one of a tile's panels.
struct Panel {
  int number;
  float unit;
  int commonest;

  TSR_DEVICE Panel(Product const& call, Operand const& x, int batch, int place)
      : number(panel_of(call, x, batch, place)),
        unit(x.units[number]),
        commonest(is_streamed(x) ? 1 : x.surveys[number].commonest) {}  // see `largest_group`
};

// What the first pass has recorded of a tile. kScoreLanes neighbouring lanes gather it together.
struct Recorded {
  Chunk total = {};
  float2 squares;
  float largest;  // of the result's, among stacked matrices
  bool share_a_key = false, doubted = false;

  // If `reads` is false, it takes harmless constants instead of reading the first pass's results.
  TSR_DEVICE Recorded(ScoreJob const& call, Tile tile, Panel a, Panel b, bool reads) {
    int const lane = threadIdx.x % kScoreLanes, index = index_of(call, tile);
    Summary of_a = {}, of_b = {};
    if (auto const* summaries = static_cast<Summary const*>(call.sums.summaries);
        summaries && reads)
      of_a = summaries[a.number], of_b = summaries[call.a.matrices * call.a.panels + b.number];
    unsigned const cleared = reads && call.cleared ? call.cleared[index] : 0;
    if (reads) share_a_key = call.sums.share_a_key[index];
    Chunk const* chunks =
        reinterpret_cast<Chunk const*>(call.sums.data) + int64_t(index) * call.sums.chunks;
    // With fused conversion, each strip of the long operand has a chunk.
    bool const streamed = is_streamed(call.a) || is_streamed(call.b);
    int const length = is_streamed(call.a) ? extent(call.m, tile.row) : extent(call.n, tile.column);
    int const count = !reads ? 0 : streamed ? blocks_of(length, kStripRows) : call.sums.chunks;
    if (lane < count) total = chunks[lane];
    squares = recorded_squares<kScoreLanes>(call, tile, lane, reads && !streamed);
#pragma unroll 2
    for (int i = lane + kScoreLanes; i < count; i += kScoreLanes) {
      Chunk const chunk = chunks[i];
#pragma unroll
      for (int n = 0; n < kSums; ++n) total.sums[n] += chunk.sums[n];
    }
    auto gather = [&](float& x) {

#pragma unroll
      for (int lanes = 1; lanes < kScoreLanes; lanes *= 2) x += shuffle_xor(x, lanes);
      if (!reads) x = 1;
    };
    gather(squares.x), gather(squares.y);
#pragma unroll
    for (float& sum : total.sums) gather(sum);
    if (streamed) squares = {total.sums[kResultSquares], total.sums[kCheckpointSquares]};
    unsigned const strips = (1 << blocks_of(extent(call.m, tile.row), kStripRows)) - 1;
    unsigned const steps =
        0x01010101 >> 8 * (kStepsAcross - blocks_of(extent(call.n, tile.column), kStepColumns));
    doubted = !samples_clear(of_a, of_b, call.k) && cleared != strips * steps;
    largest = squares.x;
    if (call.stacked_rows) take_worst_matrix(call, tile, reads);
  }

  // The least result and the largest checkpoints. The cast has done likewise for the statistics.
  TSR_DEVICE void take_worst_matrix(ScoreJob const& call, Tile tile, bool reads) {
    int const matrices = reads ? extent(call.m, tile.row) / call.stacked_rows : 0;
    auto include = [&](float least, float most, float checkpoints) {
      squares = {fminf(squares.x, least), maximum(squares.y, checkpoints)};
      largest = maximum(largest, most);
    };
    if (reads) squares.y = largest = 0;
    for (int i = threadIdx.x % kScoreLanes; i < matrices; i += kScoreLanes) {
      float2 const own = stacked_squares(call, tile, call.stacked_rows, i);
      include(own.x, own.x, own.y);
    }
    for (int lanes = 1; lanes < kScoreLanes; lanes *= 2) {
      auto other = [&](float x) { return shuffle_xor(x, lanes); };
      include(other(squares.x), other(largest), other(squares.y));
    }
  }
};

// `size` becomes a bound on the tile's norm in |alpha|*|A|*|B|.
TSR_DEVICE TileStats tile_stats(ScoreJob const& call, Tile tile, Panel a, Panel b,
                                Recorded const& recorded, double& size) {
  auto const& sum = recorded.total.sums;
  Norms const norms(call, recorded.squares, a.unit, b.unit);
  double const scale_a = double(a.unit) * a.unit, scale_b = double(b.unit) * b.unit;
  // A row and a column with one key err together, which can double their entry's variance. Rows
  // that share a key err as one row of their joint size would.
  float const together = recorded.share_a_key ? 2 : 1, variance = together * sum[kVariance];
  float const peak = together * (a.commonest * sum[kRowPeak] + b.commonest * sum[kColumnPeak]);
  double const alpha = fabs(call.alpha), unit = alpha * scale_a * scale_b;
  // With fused conversion nothing sums Z, so Cauchy-Schwarz bounds both of its uses.
  bool const streamed = is_streamed(call.a) || is_streamed(call.b);
  double const excess = double(call.k) * sum[kSquares] - double(sum[kSize]) * sum[kSize];
  double const spread = unit * sqrt(fmax(excess, 0.));
  size = streamed ? spread : unit * sum[kSize];
  TileStats t;
  t.norm = norms.result, t.entries = entries_of(call, tile);
  double largest = t.norm;
  if (call.stacked_rows) {
    largest = Norms(call, {recorded.largest, 0}, a.unit, b.unit).result;
    t.entries = call.stacked_rows * extent(call.n, tile.column);
  }
  t.a_norm = scale_a * sqrtf(sum[kRowSquares]), t.b_norm = scale_b * sqrtf(sum[kColumnSquares]);
  t.rounding = unit * sqrtf(variance);
  t.dominant = unit * sqrtf(fminf(peak, variance)) * kDominantSigmas;
  t.drift = alpha * call.drift * norms.checkpoints;
  double const reach = streamed ? kWorstReach * size : kMeanReach * size + kReachDeviation * spread;
  t.products = call.loss * fmin(size / 2, reach);
  t.underflow = unit * sum[kLost];
  t.narrowing = call.tolerance.wide ? kNarrowing * size : 0;
  t.output = kOutputRounding * (alpha * sqrtf(call.pieces) * norms.checkpoints + largest);
  if (!call.tolerance.wide && size > 0) t.output += kSubnormal * fmax(alpha, 1.) * sqrt(t.entries);
  double const truncation = t.drift + t.products;
  t.error = hypot(t.rounding, truncation) + t.dominant + t.underflow + t.narrowing + t.output;
  if (call.stacked_rows && largest + t.error > FLT_MAX) t.error = INFINITY;
  t.row = tile.row, t.column = tile.column, t.batch = tile.batch;
  return t;
}

// The cheapest allowed engine that copes with the hazards, and meets the tolerance if the call
// insists on that.
TSR_DEVICE int choose_engine(ScoreJob const& call, unsigned hazards, double size, double norm,
                             double entries) {
#pragma unroll
  for (int engine = kFp16Engine + 1; engine < kEngines; ++engine) {
    if (!(call.ladder.engines >> engine & 1) || hazards & ~row_of(engine).copes_with) continue;
    if (!call.ladder.insists || meets(call, engine, size, norm, entries)) return engine;
  }
  return call.ladder.last_resort;
}

// Scores one block's tiles, and calls flag() if some need more work. Cold instruction fetches would
// take most of its time. So with `warms_up` it first runs on dummy values, while the first pass is
// still running.
template <class Judge, class Flag>
TSR_DEVICE void score(ScoreJob const& call, int item, bool rehearses, Flag flag) {
  int const thread = item * kScoreThreads + threadIdx.x;
  int const index = min(thread / kScoreLanes, call.tiles - 1);
  Tile const tile = tile_at(call, index);
  Panel const a(call, call.a, tile.batch, tile.row), b(call, call.b, tile.batch, tile.column);
  bool const mirrored = is_mirrored(call, tile.row, tile.column);
  bool const skipped = skips_first_pass(call.hopeless);

#pragma unroll 1
  for (int rehearsing = warp_uniform(rehearses); rehearsing >= 0;
       rehearsing = warp_uniform(rehearsing) - 1) {
    if (!rehearsing) await_previous_kernel();
    bool const finite =
        rehearsing || !(call.a.surveys[a.number].not_finite | call.b.surveys[b.number].not_finite);
    Recorded const recorded(call, tile, a, b, !rehearsing && !skipped && !mirrored);
    double size;
    TileStats const stats = tile_stats(call, tile, a, b, recorded, size);
    Verdict verdict = Judge::judge(call, stats);
    verdict.accepted |= isinf(call.tolerance.tau);
    verdict.accepted &= call.may_accept && (finite || !call.tolerance.wide);
    double const least_norm = fmax(stats.norm - stats.error, 0.);
    if (skipped) verdict = {nan(""), false};
    if (mirrored) verdict = {0, true};

    auto choose = [&](unsigned hazards) {
      return choose_engine(call, hazards | (finite ? 0 : kNotFinite),
                           with_c(call, size, least_norm), least_norm, stats.entries);
    };
    int const engine = verdict.accepted ? kFp16Engine : choose(0);
    int const fallback = choose(kWideRange);
    // The vote keeps the compiler from dropping the arithmetic from the warm-up.
    bool const flags = __any_sync(kWholeWarp, engine != kFp16Engine || recorded.doubted);
    if (rehearsing || thread != index * kScoreLanes) continue;
    call.scores[index] = verdict.score;
    call.engines[index] = engine, call.fallbacks[index] = fallback;
    if (call.doubted) call.doubted[index] = recorded.doubted;
    if (flags && threadIdx.x % 32 == 0) flag();
    if (engine != kFp16Engine && row_of(engine).on_fp16_parts)
      call.a.marks[a.number] = call.b.marks[b.number] = 1;
  }
}

}  // namespace tsr::scoring
