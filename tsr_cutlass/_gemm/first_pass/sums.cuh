// The part of scoring that needs only the cast. The first pass runs it on its spare warps, which on
// Hopper have only 40 registers. Each entry point is called by warp number `warp` of `warps`.
#pragma once

#include "cp_async.cuh"
#include "stats.cuh"
#include "summary.cuh"

namespace tsr::summing {

static_assert(sizeof(Summary) <= kSummaryBytes);

// A warp sums a square of tiles at once, over a chunk of K.
constexpr int kPanels = 2 * kSumsSide, kLanesPerTile = 32 / (kSumsSide * kSumsSide);
constexpr int kBuffers = 2;
static_assert(kLanesPerTile == kSums, "each lane ends with one sum");
static_assert(kPanels * kLanesPerTile == 32, "a tile's lanes also look at one panel");

// One warp's.
union Scratch {
  uint4 pairs[kBuffers][kPanels][32];  // of neighbouring k
  unsigned sorted_keys[kTile];
};

TSR_DEVICE float quick_root(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The most that values too small for the dither lose in one column of a panel. kLanesPerTile lanes
// compute it.
TSR_DEVICE float underflow_of(Operand const& x, int panel) {
  float4 const* maxima = reinterpret_cast<float4 const*>(x.infos[panel].maxima);
  float const unit = x.units[panel];
  float sum = 0;
#pragma unroll
  for (int row = 0; row < kTile / 4; row += kLanesPerTile) {
    float4 const tops = maxima[row + own_lane() % kLanesPerTile];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float const weight = weight_of(root_for((&tops.x)[i], kScaledExponent), unit);
      sum += weight * weight;
    }
  }
  return float(kUndithered) * quick_root(sum_over_lanes<1, kLanesPerTile>(sum));
}

TSR_DEVICE void add(float (&sum)[kSums], float4 a, float4 b, float lost_a, float lost_b) {
  float const root_a = quick_root(a.x), root_b = quick_root(b.x);
  sum[kVariance] = fmaf(a.y, b.x, fmaf(a.x, b.y, sum[kVariance]));
  sum[kRowPeak] += a.z * b.x, sum[kColumnPeak] += a.x * b.z;
  sum[kSize] += root_a * root_b;
  sum[kSquares] += a.x * b.x;
  sum[kLost] = fmaf(fminf(root_a, lost_a), root_b, fmaf(root_a, fminf(root_b, lost_b), sum[kLost]));
  sum[kRowSquares] += a.x, sum[kColumnSquares] += b.x;
}

// The total of sums[lane % kSums] over a tile's lanes.
TSR_DEVICE float transposing_sum(float (&sums)[kSums]) {
#pragma unroll
  for (int half = kSums / 2; half > 0; half /= 2) {
    bool const upper = own_lane() & half;
#pragma unroll
    for (int n = 0; n < kSums / 2; ++n) {
      if (n >= half) continue;
      float const kept = upper ? sums[n + half] : sums[n], sent = upper ? sums[n] : sums[n + half];
      sums[n] = kept + shuffle_xor(sent, half);
    }
  }
  return sums[0];
}

// Each lane returns one sum of one of the square's tiles. Past the edge, the last panel stands in.
TSR_DEVICE float sum_square(SumsParams const& params, Tile first, int chunk, Scratch& scratch) {
  int const lane = own_lane(), own = lane / kLanesPerTile, begin = chunk * params.chunk_depth;
  bool const is_b = own >= kSumsSide;
  Operand const& x = is_b ? params.b : params.a;
  int const number = min((is_b ? first.column : first.row) + own % kSumsSide, x.panels - 1);
  int const panel = panel_of(params, x, first.batch, number);
  auto const* source = reinterpret_cast<uint4 const*>(stats_of(x, panel, params.k) + begin);
  int const pairs = min(params.chunk_depth, stats_pitch(params.k) - begin) / 2;
  auto start = [&](int pair) {
#pragma unroll
    for (int run = 0; run < 32; run += kLanesPerTile) {
      int const i = run + lane % kLanesPerTile;
      cp_async<16>(&scratch.pairs[pair / 32u % kBuffers][own][i], source + pair + i,
                   pair + i < pairs);
    }
    cp_async_commit();
  };
  __syncwarp();
  for (int i = 0; i < kBuffers; ++i) start(32 * i);

  int const of_a = own / kSumsSide, of_b = kSumsSide + own % kSumsSide;
  float const lost = underflow_of(x, panel);
  float const lost_a = __shfl_sync(kWholeWarp, lost, of_a * kLanesPerTile);
  float const lost_b = __shfl_sync(kWholeWarp, lost, of_b * kLanesPerTile);
  float sums[kSums] = {};
#pragma unroll 1
  for (int pair = 0; pair < pairs; pair += 32) {
    cp_async_wait<kBuffers - 1>();
    __syncwarp();
    auto const& buffer = scratch.pairs[pair / 32u % kBuffers];
#pragma unroll 1
    for (int i = lane % kLanesPerTile; i < 32; i += kLanesPerTile) {
      uint4 const a = buffer[of_a][i], b = buffer[of_b][i];
      add(sums, unpack_stats({a.x, a.y}), unpack_stats({b.x, b.y}), lost_a, lost_b);
      add(sums, unpack_stats({a.z, a.w}), unpack_stats({b.z, b.w}), lost_a, lost_b);
    }
    __syncwarp();
    start(pair + 32 * kBuffers);
  }
  cp_async_wait<0>();
  return transposing_sum(sums);
}

// For each tile, sums over k of its panels' statistics.
TSR_DEVICE void sum_over_k(SumsParams const& params, int warp, int warps, Scratch& scratch) {
#pragma unroll 1
  for (int item = warp; item < params.squares * params.sums.chunks; item += warps) {
    auto first = [&] {
      Tile const square =
          tile_at(unsigned(opaque(item)) % params.squares, blocks_of(params.tiles_down, kSumsSide),
                  blocks_of(params.tiles_across, kSumsSide));
      return Tile{square.batch, square.row * kSumsSide, square.column * kSumsSide};
    };
    auto chunk = [&] { return unsigned(opaque(item)) / params.squares; };
    Tile tile = first();
    if (is_mirrored(params, tile.row, tile.column)) continue;
    float const total = sum_square(params, tile, chunk(), scratch);
    int const lane = own_lane(), own = lane / kLanesPerTile;
    tile = first(), tile.row += own / kSumsSide, tile.column += own % kSumsSide;
    if (tile.row >= params.tiles_down || tile.column >= params.tiles_across) continue;
    int64_t const place = int64_t(index_of(params, tile)) * params.sums.chunks + chunk();
    params.sums.data[place * kSums + lane % kSums] = total;
  }
}

// For each tile, whether its panels have a key in common.
TSR_DEVICE void compare_keys(SumsParams const& params, int warp, int warps, Scratch& scratch) {
#pragma unroll 1
  for (int index = warp; index < params.tiles; index += warps) {
    Tile const tile = tile_at(params, index);
    if (is_mirrored(params, tile.row, tile.column)) continue;
    PanelInfo const& a = params.a.infos[panel_of(params, params.a, tile.batch, tile.row)];
    PanelInfo const& b = params.b.infos[panel_of(params, params.b, tile.batch, tile.column)];
    int const lane = own_lane();
    unsigned keys[kTile / 32], others[kTile / 32], ranks[kTile / 32];
#pragma unroll
    for (int i = 0; i < kTile / 32; ++i) {
      keys[i] = a.keys[32 * i + lane];
      others[i] = b.keys[32 * i + lane], ranks[i] = b.rows[32 * i + lane].rank;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTile / 32; ++i) scratch.sorted_keys[ranks[i]] = others[i];
    __syncwarp();
    bool found = false;
#pragma unroll
    for (unsigned const key : keys) {
      unsigned const* at = scratch.sorted_keys;
#pragma unroll
      for (int leap = kTile / 2; leap > 0; leap /= 2) at += at[leap] <= key ? leap : 0;
      found |= *at == key && key != kNoKey;
    }
    found = __any_sync(kWholeWarp, found);
    if (lane == 0) params.sums.share_a_key[index] = found;
  }
}

// For each panel, the underflow check's summary.
TSR_DEVICE void summarise_panels(SumsParams const& params, int warp, int warps) {
  if (!params.sums.summaries) return;
  int const in_a = params.a.matrices * params.a.panels;
#pragma unroll 1
  for (int panel = warps - 1 - warp; panel < in_a + params.b.matrices * params.b.panels;
       panel += warps) {
    if (is_fused(panel < in_a ? params.a : params.b)) continue;
    PanelRecords records;
    records.read(panel < in_a ? params.a : params.b, panel < in_a ? panel : panel - in_a);
    Summary const summary = summarise(records, params.need_per_tiny);
    if (own_lane() == 0) static_cast<Summary*>(params.sums.summaries)[panel] = summary;
  }
}

}  // namespace tsr::summing
