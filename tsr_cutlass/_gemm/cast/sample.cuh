// Samples each row. The sample gives a guess of the row's scale, the key of its dither, and its
// level: a magnitude that most of a dense row reaches, which the underflow check uses.
#pragma once

#include "cast_rows.cuh"
#include "stats.cuh"

namespace tsr::casting {

static_assert(kSamples == kRuns * kRun && kSampleRun == kRun);

// Hashes a run. Of each exponent it uses only the last bit, so scaling a row by a power of four
// keeps its dither. Adding zero turns -0 into 0.
TSR_DEVICE unsigned key_of(float const (&x)[kRun], int run) {
  unsigned key = kSeed + run;
#pragma unroll
  for (float value : x) {
    key = (key ^ (__float_as_uint(value + 0.f) & kKeyedBits)) * kHashFirst;
    key = __funnelshift_l(key, key, kKeyRotation);
  }
  return hash(key);
}

// Merges each of a thread's rows over the neighbouring lanes that share it, and leaves two of those
// lanes with each row.
template <class Merge>
TSR_DEVICE unsigned over_runs(unsigned const (&x)[kRows], Merge merge) {
  auto keep_half = [&](unsigned lower, unsigned upper, int lanes) {
    bool const is_upper = threadIdx.x & lanes;
    return merge(is_upper ? upper : lower, shuffle_xor(is_upper ? lower : upper, lanes));
  };
  unsigned const own = keep_half(keep_half(x[0], x[2], 4), keep_half(x[1], x[3], 4), 2);
  return merge(own, shuffle_xor(own, 1));
}

TSR_DEVICE unsigned sum_over_runs(unsigned const (&x)[kRows]) {
  return over_runs(x, [](unsigned a, unsigned b) { return a + b; });
}

// A few rows' samples, with a lane for each run. Whole warps take part.
class Sample {
 public:
  static constexpr int kLanesPerRow = kRuns / kRows;

  TSR_DEVICE Sample(CastParams const& params, Panel const& panel, int first_row,
                    bool takes_part = true)
      : row(first_row + unsigned(opaque(threadIdx.x)) / kLanesPerRow) {
    if (!takes_part) return;
    int const k = unsigned(params.k - 1) / kRun * (threadIdx.x % kRuns) / (kRuns - 1) * kRun;
    RowReader const reader = panel.reader(row & -kRows, k);
    Fetched fetched;
    reader.fetch(fetched, params.k - k);
    reader.unpack(fetched, x);
  }

  // A guessed scale leaves headroom for outliers. If the sample already spans a wide range, the
  // small values need that room, so the row gets none where the cast `MayRecast`.
  template <Mode M, bool MayRecast = true>
  TSR_DEVICE Rounding rounding(Panel const& panel) const {
    unsigned keys[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) keys[r] = key_of(x[r], threadIdx.x % kRuns);
    unsigned const top = this->top();
    unsigned const key = M == Mode::kStochastic ? sum_over_runs(keys) : kNoKey;
    bool const is_wide = MayRecast && (top >> 24) >= level() + kWideBinades;
    return {root_for(__uint_as_float(top / 2), is_wide ? kScaledExponent : kGuessExponent),
            row < panel.rows ? key : kNoKey};
  }

  TSR_DEVICE void record(Panel const& panel, Rounding rounding) const {
    if (threadIdx.x % kLanesPerRow) return;
    panel.info().rows[row].guess = __float_as_uint(rounding.root) >> 23;
    panel.info().keys[row] = rounding.key;
  }

  // Records the row's level, and how many samples reach it. Returns whether the row is uneven,
  // which means that its sample is unlikely to pass the underflow check: see summary.cuh.
  TSR_DEVICE bool record_level(Panel const& panel) const {
    unsigned const own_level = level();
    unsigned filled[kRows] = {};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float const least =
          __uint_as_float(__shfl_sync(kWholeWarp, own_level, r * kLanesPerRow, kRuns) << 23);
      filled[r] = count(x[r], [&](float value) { return fabsf(value) >= least; });
    }
    unsigned const own_filled = sum_over_runs(filled);
    unsigned const top = this->top();
    if (threadIdx.x % kLanesPerRow) return false;
    Sampled& sampled = panel.info().rows[row];
    sampled.level = own_level, sampled.filled = own_filled;
    return top && (top >> 24 >= own_level + kUnevenBinades || 8 * own_filled < 5 * kSamples);
  }

  int const row;  // that this thread answers for

 private:
  // The largest `magnitude`.
  TSR_DEVICE unsigned top() const {
    unsigned tops[kRows] = {};
#pragma unroll
    for (int i = 0; i < kRows * kRun; ++i)
      tops[i / kRun] = max(tops[i / kRun], magnitude(x[i / kRun][i % kRun]));
    return over_runs(tops, [](unsigned a, unsigned b) { return max(a, b); });
  }

  // The exponent of a power of two somewhat below the geometric mean of the non-zero samples.
  TSR_DEVICE unsigned level() const {
    constexpr unsigned kCountShift = 16, kTopByte = 1 << 24;
    unsigned sums[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      sums[r] = count(x[r], [](float value) { return value != 0; }) << kCountShift;
#pragma unroll
      for (float value : x[r]) sums[r] = __dp4a(magnitude(value), kTopByte, sums[r]);
    }
    unsigned const both = sum_over_runs(sums);
    // The half keeps the quotient clear of the integers, so an approximate one has the same floor.
    float const mean = __fdividef(both % (1 << kCountShift) + 0.5f, max(both >> kCountShift, 1u));
    return max(int(mean) - kLevelBinades, 0);
  }

  float x[kRows][kRun] = {};
};

// Uses the carry flag, which takes half the instructions of a comparison and a select.
TSR_DEVICE void count_if_less(unsigned& count, unsigned x, unsigned y) {
  asm("{ .reg .u32 sum; add.cc.u32 sum, %1, %2; addc.u32 %0, %0, 0; }"
      : "+r"(count)
      : "r"(~x), "r"(y));
}

// Records the ranks of the keys of kTile >> `log_parts` rows from `first` on, among the panel's.
// The commonest key's count goes into the findings. Run by a whole block.
template <Mode M>
TSR_DEVICE void rank_keys(Shared& shared, Panel const& panel, int first, int log_parts) {
  unsigned const* keys = shared.keys;
  unsigned const t = opaque(threadIdx.x), lanes = kThreads / kTile << log_parts,
                 lane = t & (lanes - 1);
  unsigned const row = first + (t * kTile / kThreads >> log_parts), key = keys[row];
  unsigned rank = row, equal = 1;
  if constexpr (M == Mode::kStochastic) {
    unsigned smaller = 0, larger = 0;
#pragma unroll 2
    for (unsigned i = lane; i < kTile / 4; i += lanes) {
      for (unsigned other : reinterpret_cast<Packed<unsigned, 4> const*>(keys)[i].values)
        count_if_less(smaller, other, key), count_if_less(larger, key, other);
    }
    unsigned both = smaller + (larger << 16);
    for (unsigned apart = 1; apart < lanes; apart *= 2) both += shuffle_xor(both, apart);
    if (row < panel.rows) rank = both & 0xffff, equal = kTile - rank - (both >> 16);
    if (equal > 1 && lane == 0) {
#pragma unroll 4
      for (unsigned other = 0; other < row; ++other) rank += keys[other] == key;
    }
  }
  if (lane == 0) panel.info().rows[row].rank = rank;
  equal = __reduce_max_sync(kWholeWarp, equal);
  if (t % 32 == 0) atomicMax(&shared.found.commonest, equal);
}

}  // namespace tsr::casting
