// The arithmetic between a pass's products: it turns 64 x 64 scores into the weights of a tile's
// rows. A thread has 32 of them, in two rows, as wgmma's accumulators lie.
//
//   Pass      Rows     Result  Weights  Of the rows of
//   forward   queries  O       P        V
//   queries   queries  dQ      dS       K
//   values    keys     dV      P        dO
//   keys      keys     dK      dS       Q
//
// P is the softmax, dP = dO V', and dS = P (dP - delta).
//
// Where one key has nearly all of a query's softmax, its dP - delta cancels. But a query's dS sum
// to zero. So the pass over queries leaves that dominant key out, and takes its dS from the
// others'.
#pragma once

#include "dropout.cuh"
#include "tiles.cuh"
#include "wgmma.cuh"

namespace tsr::attention {

enum class Pass { forward, queries, values, keys };

using Scores = float[32];

// The weights' parts, as the A operands of four wgmmas, and what undoes each row's scale.
struct Weights {
  unsigned parts[4][kParts][4];
  float factors[2];
};

// exp(x), with no care for a subnormal result.
TSR_DEVICE float exponential(float x) {
  x *= 1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// As `opaque`. Or else each entry's address would be computed from the start.
TSR_DEVICE float* opaque_address(float* x) {
  asm volatile("" : "+l"(x));
  return x;
}

TSR_DEVICE float max_in_row(float x) { return over_lanes<1, 4>(x, fmaxf); }

// One thread's state for its two rows.
template <Pass ThePass>
struct Weigher {
  static constexpr bool kIsForward = ThePass == Pass::forward;
  static constexpr bool kByKeys = ThePass == Pass::values || ThePass == Pass::keys;
  static constexpr bool kHasSlopes = ThePass == Pass::queries || ThePass == Pass::keys;  // dS

  AttendParams const& p;
  int head, row;        // the second is 8 further down
  float factors[2][2];  // for each operand and row: what undoes the scales of a product
  float tops[2];  // the largest score so far, or the log of the sum that the forward pass found
  float deltas[2], sums[2] = {};
  float slope_sums[2] = {};  // of dS, without the dominant key's
  int dominant_keys[2] = {-1, -1};

  TSR_DEVICE Weigher(AttendParams const& p, int head, int row) : p(p), head(head), row(row) {
    Rows const& own = rows_of(p.sides[kByKeys], head, row / kTile);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int const i = row % kTile + 8 * r;
      factors[0][r] = own.units[0][i] * kUnlift;
      if (kHasSlopes) factors[1][r] = own.units[1][i] * kUnlift;
      tops[r] = ThePass == Pass::queries ? own.log_sums[i] : -INFINITY;
      if (ThePass == Pass::queries) deltas[r] = own.deltas[i];
    }
  }

  static TSR_DEVICE int first_column(int tile) { return tile * kTile + threadIdx.x % 4 * 2; }

  // An accumulator's column, past the thread's first.
  static TSR_DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

  static TSR_DEVICE float at(float const (&columns)[kTile], int i) {
    float2 const pair = reinterpret_cast<float2 const*>(columns)[i / 4 * 4 + threadIdx.x % 4];
    return i % 2 ? pair.y : pair.x;
  }

  // Calls `visit` on each of the thread's entries of a (query, key) array that lies inside it.
  template <class Visit>
  TSR_DEVICE void for_entries(Array const& x, int tile, Visit visit) const {
    int64_t const down = kByKeys ? 1 : x.row_stride, across = kByKeys ? x.row_stride : 1;
    int const column = first_column(tile);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      bool const is_inside = row + 8 * r < p.sides[kByKeys].length;
      int const columns = opaque(is_inside ? p.sides[!kByKeys].length - column : 0);
      float* entry = opaque_address(row_of(x, p, head, 0) + (row + 8 * r) * down + column * across);
#pragma unroll
      for (int i = 2 * r; i < 32; i += i % 2 ? 3 : 1) {
        if (column_of(i) < columns) visit(i, entry);
        entry += (i % 2 ? 7 : 1) * across;
        if (kByKeys) entry = opaque_address(entry);
      }
    }
  }

  // Called while the products run, which hides the wait for memory.
  TSR_DEVICE void fetch_bias(Scores& bias, int tile) const {
#pragma unroll
    for (float& x : bias) x = 0;
    if (p.bias.data) for_entries(p.bias, tile, [&](int i, float const* x) { bias[i] = __ldg(x); });
  }

  // Every pass must round a score alike, or large ones would not cancel against the log of the sum.
  TSR_DEVICE void scale_and_mask(Scores& s, Scores const& bias, Rows const& columns,
                                 int tile) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      s[i] = fmaf(s[i] * factors[0][row_in_pair(i)], at(columns.units[0], i) * p.scale, bias[i]);
    }
    int const column = first_column(tile), length = p.sides[!kByKeys].length;
    int const own = warp_uniform(row / kTile);
    if ((tile + 1) * kTile > length || p.is_causal && (kByKeys ? tile <= own : tile >= own)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        int const diagonal = row + 8 * r;
        int const first = (p.is_causal && kByKeys ? diagonal : 0) - column;
        int const end = (p.is_causal && !kByKeys ? min(diagonal + 1, length) : length) - column;
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          bool const is_masked = kByKeys && column_of(i) < first || column_of(i) >= end;
          if (row_in_pair(i) == r && is_masked) s[i] = -INFINITY;
        }
      }
    }
  }

  // The online softmax: when a row's largest score rises, what has been summed shrinks to match.
  template <int N>
  TSR_DEVICE void raise_tops(Scores const& s, float (&totals)[N], float (&offsets)[2]) {
    float higher[2] = {tops[0], tops[1]}, decays[2];
#pragma unroll
    for (int i = 0; i < 32; ++i) higher[row_in_pair(i)] = fmaxf(higher[row_in_pair(i)], s[i]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      higher[r] = max_in_row(higher[r]);
      offsets[r] = higher[r] == -INFINITY ? 0 : higher[r];
      decays[r] = exponential(tops[r] - offsets[r]);
      tops[r] = higher[r], sums[r] *= decays[r];
    }
    if (__any_sync(kWholeWarp, decays[0] != 1 || decays[1] != 1)) {
#pragma unroll
      for (int i = 0; i < N; ++i) totals[i] *= decays[row_in_pair(i)];
    }
  }

  TSR_DEVICE void drop(Scores& x, int tile) const {
    if (!p.dropout.least_kept) return;
    int const top = row / 16 * 16, left = tile * kTile;
    unsigned const kept = kept_scores<kByKeys>(p, head, kByKeys ? left : top, kByKeys ? top : left);
#pragma unroll
    for (int i = 0; i < 32; ++i) x[i] *= kept >> i & 1 ? p.dropout.factor : 0;
  }

  // Turns P into dS. `added` has the thread's sums of P.
  TSR_DEVICE void differentiate(Scores& s, Scores const& slopes, Rows const& columns, int tile,
                                float const (&added)[2]) {
    unsigned dominant = 0;
    bool const may_have_one = __any_sync(kWholeWarp, fmaxf(added[0], added[1]) > float(kDominant));
    if (may_have_one) {
#pragma unroll
      for (int i = 0; i < 32; ++i) dominant |= (s[i] > float(kDominant)) << i;
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      float const delta = kByKeys ? at(columns.deltas, i) : deltas[row_in_pair(i)];
      s[i] *= fmaf(slopes[i] * factors[1][row_in_pair(i)], at(columns.units[1], i), -delta);
    }
    if (may_have_one) {
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        int const r = row_in_pair(i);
        if constexpr (kByKeys) {
          float const slope = at(columns.dominant_slopes, i);
          if (dominant >> i & 1 && !isnan(slope)) s[i] = slope;
        } else if (dominant >> i & 1 && fabsf(tops[r]) < float(kLargestLogSum)) {
          // Times zero, so that a NaN stays.
          s[i] *= 0, dominant_keys[r] = first_column(tile) + column_of(i);
        }
      }
    }
    if constexpr (!kByKeys) {
      float own[2] = {};
#pragma unroll
      for (int i = 0; i < 32; ++i) own[row_in_pair(i)] += s[i];
      slope_sums[0] += own[0], slope_sums[1] += own[1];
    } else if (p.bias_gradient.data) {
      for_entries(p.bias_gradient, tile, [&](int i, float* x) { __stcs(x, s[i]); });
    }
  }

  // `s` and `slopes` are the Tensor Cores' sums for the scores and for dP.
  template <int N>
  TSR_DEVICE void weigh(Scores& s, Scores& slopes, Scores const& bias, Rows const& columns,
                        int tile, float (&totals)[N], Weights& weights) {
    scale_and_mask(s, bias, columns, tile);
    float offsets[2] = {tops[0], tops[1]}, added[2] = {};
    if (kIsForward) raise_tops(s, totals, offsets);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      s[i] = exponential(s[i] - (kByKeys ? at(columns.log_sums, i) : offsets[row_in_pair(i)]));
      added[row_in_pair(i)] += s[i];
    }
    sums[0] += added[0], sums[1] += added[1];

    drop(kHasSlopes ? slopes : s, tile);
    if constexpr (kHasSlopes) differentiate(s, slopes, columns, tile, added);

    // A weight takes on the unit of the row that it multiplies, and then each row of weights gets
    // a unit of its own. So FP16's range holds the terms that matter, however the rows differ.
    float largest[2] = {}, lifts[2];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      s[i] *= at(columns.units[!kHasSlopes], i);
      largest[row_in_pair(i)] = fmaxf(largest[row_in_pair(i)], fabsf(s[i]));
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float const unit = unit_of(max_in_row(largest[r]));
      lifts[r] = lift_of(unit), weights.factors[r] = unit * kUnlift;
    }
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      float const lift = lifts[row_in_pair(i)];
      split_pair(s[i] * lift, s[i + 1] * lift, weights.parts[i / 8], i / 2 % 4);
    }
  }

  // Adds the dominant key's term, and writes what the passes over keys read.
  //
  // The log of a sum may be too large for FP32 to hold its fraction, as with a bias of -1e9. So
  // this pass has summed P again, and `inverse` corrects for that.
  template <int N>
  TSR_DEVICE void conclude_query(int r, float inverse, float (&totals)[N]) const {
    int const own = row + 8 * r, first = threadIdx.x % 4 * 2;
    int const key = over_lanes<1, 4>(dominant_keys[r], [](int x, int y) { return max(x, y); });
    float const slope = -sum_over_lanes<1, 4>(slope_sums[r]);
    if (own >= p.sides[0].length) return;
    if (first == 0) {
      Rows& rows = rows_of(p.sides[0], head, own / kTile);
      rows.units[1][own % kTile] = factors[1][r] * (1 / kUnlift) * inverse;
      rows.deltas[own % kTile] = deltas[r] * inverse;
      if (key >= 0) rows.dominant_slopes[own % kTile] = slope * inverse;
    }
    if (key < 0) return;
    float const* const from = row_of(p.keys, p, head, key) + first;
#pragma unroll
    for (int i = 2 * r; i < N; i += 4) {
      float2 pair = {};
      if (column_of(i) < p.keys.width) pair = *reinterpret_cast<float2 const*>(from + column_of(i));
      totals[i] += slope * pair.x, totals[i + 1] += slope * pair.y;
    }
  }

  template <int N>
  TSR_DEVICE void store(float (&totals)[N]) const {
    int const length = p.sides[kByKeys].length, first = threadIdx.x % 4 * 2;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int const own = row + 8 * r;
      float const sum = kByKeys ? 1 : sum_over_lanes<1, 4>(sums[r]);
      float const inverse = sum == 0 ? 0 : 1 / sum;  // a row that is wholly masked gives zeros
      if (kIsForward && first == 0 && own < p.log_sums.width) {
        float const log_sum = sum == 0 ? 0 : tops[r] + logf(sum);
        *row_of(p.log_sums, p, head, own) = own < length ? log_sum : INFINITY;
      }
      if constexpr (ThePass == Pass::queries) conclude_query(r, inverse, totals);
      if (own >= length) continue;
      float const factor = kHasSlopes ? inverse * p.scale : inverse;
      float* const to = row_of(p.result, p, head, own) + first;
#pragma unroll
      for (int i = 2 * r; i < N; i += 4) {
        float2 const pair = {totals[i] * factor, totals[i + 1] * factor};
        if (column_of(i) < p.result.width) *reinterpret_cast<float2*>(to + column_of(i)) = pair;
      }
    }
  }
};

}  // namespace tsr::attention
