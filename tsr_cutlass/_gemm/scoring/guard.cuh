// The first pass's underflow check. It sends an accepted tile to recovery if FP16's range may cost
// some entry too much. docs/design/bound.md gives the argument, and reference/scoring.py the same
// check in NumPy.
//
// Each row is divided by its maximum. A row's `need` is what its tiny values can lose, divided by
// the fraction of S = |A|*|B| that they are allowed to lose. An entry is safe if its S is at least
// its row's need plus its column's, or if S is zero.
#pragma once

#include "in_place_sm80.cuh"
#include "lists.cuh"
#include "summary.cuh"

namespace tsr::guarding {

using namespace in_place;

constexpr int kDoubts = 32;  // tiles that a block collects at once

// An accepted tile that the samples do not clear: where along K its panels overlap, and after how
// many stages its sums must be on course to clear it.
struct Doubt {
  int index, begin, depth, stages;
};

TSR_DEVICE Doubt first_look(ScoreJob const& job, int turn) {
  if (turn >= job.tiles) return {};
  Tile const tile = tile_at(job, TileList{}, turn);
  if (is_mirrored(job, tile.row, tile.column)) return {};
  int const index = index_of(job, tile);
  if (job.engines[index] != kFp16Engine || !job.doubted[index]) return {};
  auto const* summaries = static_cast<Summary const*>(job.sums.summaries);
  Summary const a = summaries[panel_of(job, job.a, tile.batch, tile.row)];
  Summary const b =
      summaries[job.a.matrices * job.a.panels + panel_of(job, job.b, tile.batch, tile.column)];

  unsigned const shared = a.occupied & b.occupied;
  int const stretch = stretch_of(job.k), begin = (__ffs(shared) - 1) * stretch;
  int const depth = min(int64_t(32 - __clz(shared)) * stretch, int64_t(job.k)) - begin;
  bool const impatient = a.tiny > job.k / kLittle && b.tiny > job.k / kLittle;
  int const stages = blocks_of(depth, kDepth);
  return {index, begin, depth,
          impatient ? min(stages, max(stages / kLittle, kLeastStages)) : stages};
}

// A stride coprime with `stages`. It visits each stage once, and meets large values early wherever
// they lie.
TSR_DEVICE int leap_over(int stages) {
  for (int leap = stages * 0.618f;; ++leap) {
    int x = stages, y = leap;
    while (y) {
      int const rest = x % y;
      x = y, y = rest;
    }
    if (x == 1) return leap;
  }
}

// Two magnitudes over their row's maximum, in BF16. A non-zero value is at least 2^-60: large
// enough that no product vanishes, and too small to matter. `factors` are the inverse root, and
// that times the stretch.
TSR_DEVICE unsigned magnitudes(float const* pair, float2 factors) {
  auto scaled = [&](float x) {
    return x == 0 ? 0 : fmaxf(fabsf(x) * factors.x * factors.y, 0x1p-60f);
  };
  return to_bf16(scaled(pair[0]), scaled(pair[1]));
}

struct Guard {
  struct SharedStorage {
    Feed<1>::SharedStorage feed;
    float2 factors[2][kTile];
    float needs[2][kTile];
    Doubt doubts[kDoubts];
    int doubted, first;  // the number of the first tile that the block is looking at
  };

  // Sums S on Tensor Cores for the last pending tile, until every entry is safe. Returns whether
  // they all are.
  static TSR_DEVICE bool second_look(ScoreJob const& job, SharedStorage& shared) {
    Doubt const& doubt = shared.doubts[shared.doubted - 1];
    Tile const tile = tile_at(job, doubt.index);
    Feed<1> feed{shared.feed,
                 {job, job.a.source, tile.batch, tile.row * kTile, job.m, doubt.begin},
                 {job, job.b.source, tile.batch, tile.column * kTile, job.n, doubt.begin},
                 doubt.depth};
    feed.fetch(0);

    unsigned const t = afresh(threadIdx.x), is_b = t / kTile;
    Operand const& x = is_b ? job.b : job.a;
    int const panel = panel_of(job, x, tile.batch, is_b ? tile.column : tile.row);
    GuardedRow const row(read_record(x, panel, t % kTile), job.need_per_tiny);
    shared.factors[is_b][t % kTile] = {row.inverse, row.inverse * row.stretch};
    shared.needs[is_b][t % kTile] = row.inverse ? row.need : -INFINITY;  // a zero row is safe

    int const stages = blocks_of(doubt.depth, kDepth), leap = leap_over(stages);
    float sums[kSums] = {};
    bool safe = false;
    for (int done = 1, next = 0; done <= stages && !safe; ++done) {
      next += leap - (next + leap >= stages ? stages : 0);
      Stage const& of_a = feed.advance(next * kDepth, [&](float (&values)[8], unsigned (&b)[1][4]) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          b[0][i] = magnitudes(values + 2 * i, shared.factors[1][threadIdx.x % kTile]);
      });
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step) {
        float values[8];
        unsigned a[4], b[4];
        read_fragment(feed.a.x, of_a, step, values);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          a[i] = magnitudes(values + 2 * i, shared.factors[0][row_of_sum(2 * i)]);
#pragma unroll
        for (int column = 0; column < kTile; column += 16) {
          load_columns(shared.feed.parts[0], step, column, b);
          mma_bf16(sums + column / 2, a, b), mma_bf16(sums + column / 2 + 4, a, b + 2);
        }
      }
      if (done > job.most_stages) break;
      if (done != doubt.stages && done != stages && done % 16 && done & (done - 1)) continue;
      // From `tile.stages` on, it first asks whether the sums are on course to reach their needs.
      // Then it asks whether they have.
      bool reached = true;
#pragma unroll 1
      for (int whole = done < doubt.stages; whole < 2 && reached; ++whole) {
        float const share = whole ? 1 : __fdividef(done, stages);
#pragma unroll
        for (int i = 0; i < kSums; ++i) {
          float const need = shared.needs[0][row_of_sum(i)] + shared.needs[1][column_of_sum(i)];
          reached &= sums[i] >= need * share || (done == stages && sums[i] == 0);
        }
        safe = reached = __syncthreads_and(reached);
        if (!reached && !whole) done = stages;  // so it stops
      }
    }
    feed.stop();
    return safe;
  }

  // The blocks take the tiles round-robin, which spreads the slow checks over the GPU.
  static TSR_DEVICE void run(ScoreJob const& job) {
    extern __shared__ __align__(128) char memory[];
    auto& shared = *reinterpret_cast<SharedStorage*>(memory);
    if (threadIdx.x == 0) shared.doubted = 0, shared.first = blockIdx.x;
    for (__syncthreads(); job.doubted && __all_sync(kWholeWarp, shared.first < job.tiles);
         __syncthreads()) {
      if (threadIdx.x < kDoubts) {
        Doubt const own = first_look(job, shared.first + threadIdx.x * gridDim.x);
        if (own.stages) shared.doubts[atomicAdd(&shared.doubted, 1)] = own;
      }
      for (__syncthreads(); __any_sync(kWholeWarp, shared.doubted); __syncthreads()) {
        bool const safe = second_look(job, shared);
        if (threadIdx.x != 0) continue;
        int const index = shared.doubts[--shared.doubted].index;
        if (!safe) job.engines[index] = job.fallbacks[index];
      }
      __syncthreads();
      if (threadIdx.x == 0) shared.first += kDoubts * gridDim.x;
    }
    write_lists_last<kThreads>(job);
  }
};

}  // namespace tsr::guarding
