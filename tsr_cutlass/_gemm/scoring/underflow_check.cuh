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

namespace tsr::underflow_check {

using namespace in_place;

constexpr int kMostPending = 32;  // tiles that a block collects at once

// An accepted tile that the samples do not clear: where along K its panels overlap, and after how
// many stages its sums must be on course to clear it.
struct PendingTile {
  int index, begin, depth, stages;
};

TSR_DEVICE PendingTile find_pending(ScoreParams const& params, int work_id) {
  if (work_id >= params.tiles) return {};
  Tile const tile = tile_at(params, TileList{}, work_id);
  if (is_mirrored(params, tile.row, tile.column)) return {};
  int const index = index_of(params, tile);
  if (params.engines[index] != kFp16Engine || !params.needs_check[index]) return {};
  auto const* summaries = static_cast<Summary const*>(params.sums.summaries);
  Summary const a = summaries[panel_of(params, params.a, tile.batch, tile.row)];
  Summary const b = summaries[params.a.matrices * params.a.panels +
                              panel_of(params, params.b, tile.batch, tile.column)];

  unsigned const shared = a.occupied & b.occupied;
  int const stretch = stretch_of(params.k), begin = (__ffs(shared) - 1) * stretch;
  int const depth = min(int64_t(32 - __clz(shared)) * stretch, int64_t(params.k)) - begin;
  bool const impatient = a.tiny > params.k / kLittle && b.tiny > params.k / kLittle;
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

struct Kernel {
  struct SharedStorage {
    Feed<1>::SharedStorage feed;
    float2 factors[2][kTile];
    float needs[2][kTile];
    PendingTile pending[kMostPending];
    int count, first;  // the number of the first tile that the block is looking at
  };

  // Sums S on Tensor Cores for the last pending tile, until every entry is safe. Returns whether
  // they all are.
  static TSR_DEVICE bool sum_and_check(ScoreParams const& params, SharedStorage& shared) {
    PendingTile const& suspect = shared.pending[shared.count - 1];
    Tile const tile = tile_at(params, suspect.index);
    Feed<1> feed{
        shared.feed,
        {params, params.a.source, tile.batch, tile.row * kTile, params.m, suspect.begin},
        {params, params.b.source, tile.batch, tile.column * kTile, params.n, suspect.begin},
        suspect.depth};
    feed.fetch(0);

    unsigned const t = opaque(threadIdx.x), is_b = t / kTile;
    Operand const& x = is_b ? params.b : params.a;
    int const panel = panel_of(params, x, tile.batch, is_b ? tile.column : tile.row);
    NormalizedRow const row(read_record(x, panel, t % kTile), params.need_per_tiny);
    shared.factors[is_b][t % kTile] = {row.inverse, row.inverse * row.stretch};
    shared.needs[is_b][t % kTile] = row.inverse ? row.need : -INFINITY;  // a zero row is safe

    int const stages = blocks_of(suspect.depth, kDepth), leap = leap_over(stages);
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
      if (done > params.most_stages) break;
      if (done != suspect.stages && done != stages && done % 16 && done & (done - 1)) continue;
      // From `suspect.stages` on, it first asks whether the sums are on course to reach their
      // needs. Then it asks whether they have.
      bool reached = true;
#pragma unroll 1
      for (int whole = done < suspect.stages; whole < 2 && reached; ++whole) {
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
  static TSR_DEVICE void run(ScoreParams const& params) {
    extern __shared__ __align__(128) char memory[];
    auto& shared = *reinterpret_cast<SharedStorage*>(memory);
    if (threadIdx.x == 0) shared.count = 0, shared.first = blockIdx.x;
    for (__syncthreads(); params.needs_check && __all_sync(kWholeWarp, shared.first < params.tiles);
         __syncthreads()) {
      if (threadIdx.x < kMostPending) {
        PendingTile const own = find_pending(params, shared.first + threadIdx.x * gridDim.x);
        if (own.stages) shared.pending[atomicAdd(&shared.count, 1)] = own;
      }
      for (__syncthreads(); __any_sync(kWholeWarp, shared.count); __syncthreads()) {
        bool const safe = sum_and_check(params, shared);
        if (threadIdx.x != 0) continue;
        int const index = shared.pending[--shared.count].index;
        if (!safe) params.engines[index] = params.fallbacks[index];
      }
      __syncthreads();
      if (threadIdx.x == 0) shared.first += kMostPending * gridDim.x;
    }
    write_lists_last<kThreads>(params);
  }
};

}  // namespace tsr::underflow_check
