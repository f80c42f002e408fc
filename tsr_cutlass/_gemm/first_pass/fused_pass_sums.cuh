// What a warp of the first pass with fused conversion sums, and what it records from that for
// scoring and the underflow check. docs/design/bound.md derives the terms.
#pragma once

#include "stats.cuh"
#include "fused_pass_rows.cuh"

namespace tsr::fused_pass {

// Here A is the operand converted on chip and B the cast one, even if the product is transposed.
TSR_DEVICE Operand const& fused_of(FusedPassParams const& params) {
  return params.transposed ? params.summing.b : params.summing.a;
}

TSR_DEVICE Operand const& cast_of(FusedPassParams const& params) {
  return params.transposed ? params.summing.a : params.summing.b;
}

constexpr int kPerPanel = kTile / 2;  // of a thread's sums

template <int Width>
struct Summed {
  float sums[Width / 2] = {};
  // A's squares times B's statistics, whose words are four BF16 columns to each of two panels: the
  // tail of X, X, W and V. So each lane of a quad has two of them, for each of its rows.
  float weighted[4] = {};
  float checkpoints[4] = {};  // their squares, by panel and row

  TSR_DEVICE void take_checkpoint(float weight = 1) {
    float squares[4] = {};
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) {
      float& own = squares[i / kPerPanel * 2 + row_in_pair(i)];
      own = fmaf(sums[i], sums[i], own);
    }
#pragma unroll
    for (int i = 0; i < Width / kPerPanel; ++i)
      checkpoints[i] = fmaf(squares[i], weight * weight, checkpoints[i]);
  }
};

// A thread's two rows, once all of K has been seen.
struct Seen {
  RowRecord records[2];
  unsigned keys[2];
  float roots[2];

  TSR_DEVICE Seen(PanelInfo const& info, Row const (&rows)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int const row = own_thread() / 4 * 2 + r;
      RowRecord& record = records[r] = {rows[r].top, rows[r].tiny, info.rows[row]};
      keys[r] = info.keys[row], roots[r] = Row::root_of(record.sampled);
#pragma unroll
      for (int lanes = 1; lanes < 4; lanes *= 2) {
        record.top = maximum(record.top, shuffle_xor(record.top, lanes));
        record.tiny += shuffle_xor(record.tiny, lanes);
      }
    }
  }

  // Inf and NaN fit no scale.
  TSR_DEVICE bool all_fit() const {
    return __all_sync(kWholeWarp, fits(records[0].top, roots[0]) && fits(records[1].top, roots[1]));
  }
};

// Records what the cast would have, for the underflow check and the split engine's parts.
TSR_DEVICE void record_rows(FusedPassParams const& params, int panel, Seen const& seen) {
  Operand const& a = fused_of(params);
  PanelInfo& info = a.infos[panel];
#pragma unroll
  for (int r = 0; r < 2 && own_thread() % 4 == 0; ++r) {
    int const row = own_thread() / 4 * 2 + r;
    info.maxima[row] = seen.records[r].top;
    a.tiny[int64_t(panel) * kTile + row] = seen.records[r].tiny;
    if (!isfinite(seen.records[r].top)) info.not_finite = 1;
  }
  Summary const summary = summarise(seen.records, ~0u, params.summing.need_per_tiny);
  int const before = params.transposed ? params.summing.a.matrices * params.summing.a.panels : 0;
  if (own_lane() == 0)
    merge_into(static_cast<Summary*>(params.summing.sums.summaries)[before + panel], summary);
}

// Rows that share a key err as one row of their joint size would. A tile's largest such group is at
// most the sum of its strips' largest.
TSR_DEVICE float largest_group(Seen const& seen, float const (&sizes)[2], bool some_share) {
  float joint[2] = {sizes[0], sizes[1]};
  if (some_share) {
    joint[0] = joint[1] = 0;
#pragma unroll 1
    for (int lane = own_thread() % 4; lane < 32; lane += 4) {
#pragma unroll
      for (int other = 0; other < 2; ++other) {
        unsigned const key = __shfl_sync(kWholeWarp, seen.keys[other], lane);
        float const size = __shfl_sync(kWholeWarp, sizes[other], lane);
        joint[0] += key == seen.keys[0] ? size : 0, joint[1] += key == seen.keys[1] ? size : 0;
      }
    }
  }
  float largest = fmaxf(joint[0], joint[1]);
#pragma unroll
  for (int lanes = 4; lanes < 32; lanes *= 2) largest = fmaxf(largest, shuffle_xor(largest, lanes));
  return largest;
}

// A strip's terms of the bound, apart from the result's squares. The lower two lanes of each quad
// return the first panel's, and the upper two the second's.
template <int Width>
TSR_DEVICE Chunk bound_terms(FusedPassParams const& params, Summed<Width> const& x,
                             Seen const& seen, float unit, bool some_share) {
  unsigned const pair = own_thread() & 2;
  float of_x[2], of_w = 0, of_v = 0, lost = 0, checkpoints = 0;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float const weight = weight_of(seen.roots[r], unit), square = weight * weight;
    auto column = [&](int c) {
      float const sum = __shfl_sync(kWholeWarp, x.weighted[2 * r + c % 2], pair + c / 2, 4);
      return sum * float(kSquaresMargin);
    };
    // So that underflow never looks like a true zero.
    auto in_unit = [&](float sum) {
      return fmaf(sum, square, sum > 0 ? float(kNonzero * kNonzero) : 0);
    };
    float const own = column(1);
    of_x[r] = in_unit(own), of_w += in_unit(column(2)), of_v += in_unit(column(3));
    float const in_a = float(kLostPerTiny) * sqrtf(seen.records[r].tiny * own);
    float const inverse = inverse_root(seen.roots[r]);
    float const in_b =
        own > 0 ? float(kLostPerTerm) * params.k * (seen.records[r].top * inverse * inverse) : 0;
    lost += (in_a + in_b) * weight * ((in_a + in_b) * weight);
    // Each lane has its own columns' checkpoints, for both panels.
    float const kept = pair ? x.checkpoints[2 + r] : x.checkpoints[r];
    float const sent = pair ? x.checkpoints[r] : x.checkpoints[2 + r];
    checkpoints += (kept + shuffle_xor(sent, 2)) * square;
  }
  checkpoints += shuffle_xor(checkpoints, 1);
  float const squares = sum_over_lanes<4, 32>(of_x[0] + of_x[1]);
  float const own_peak = float(kMostVariance) * largest_group(seen, of_x, some_share);
  float const other_peak = sum_over_lanes<4, 32>(of_w);
  Chunk chunk = {};
  chunk.sums[kVariance] = fmaf(float(kMostVariance), squares, sum_over_lanes<4, 32>(of_v));
  if (!seen.all_fit()) chunk.sums[kVariance] = INFINITY;
  chunk.sums[kRowPeak] = params.transposed ? other_peak : own_peak;
  chunk.sums[kColumnPeak] = params.transposed ? own_peak : other_peak;
  chunk.sums[kSquares] = squares;
  chunk.sums[kLost] = sqrtf(sum_over_lanes<4, 32>(lost));
  chunk.sums[kCheckpointSquares] = sum_over_lanes<4, 32>(checkpoints);
  return chunk;
}

}  // namespace tsr::fused_pass
