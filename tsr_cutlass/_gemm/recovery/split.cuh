// What the split engines of both backends share.
#pragma once

#include "slices.cuh"
#include "underflow.cuh"

namespace tsr {

// Without a list, it takes every tile that is not mirrored.
TSR_DEVICE int count_tiles(SplitJob const& job) {
  return job.list.length ? __ldca(job.list.length) : job.unlisted;
}

// The lower triangle, in bands of rows as `rasterize` has them. Each ends in a small triangle.
TSR_DEVICE Tile in_triangle(int turn, int side) {
  auto before = [](int row) { return row * (row + 1) / 2; };
  auto row_of = [&](int place) {
    int const row = ((8.f * place + 1) * rsqrtf(8.f * place + 1) - 1) / 2;  // to within one
    return row + (before(row + 1) <= place) - (before(row) > place);
  };
  int const batch = turn / before(side), within = turn - batch * before(side);
  int const top = row_of(within) / kListBand * kListBand, height = min(kListBand, side - top);
  int const rest = within - before(top), past = rest - top * height;
  if (past < 0) return {batch, top + rest % height, rest / height};
  int const row = row_of(past);
  return {batch, top + row, top + past - before(row)};
}

TSR_DEVICE Tile listed_tile(SplitJob const& job, int listed) {
  if (job.halved && !job.list.indices) return in_triangle(listed, job.tiles_down);
  return tile_at(job, job.list, listed);
}

// What one warp works out of a tile's profiles, for the warps that multiply. Numbers are BF16.
struct TileNotes {
  enum : uint16_t { kCleared = 1, kRaises = 2 };
  struct alignas(8) Row {
    uint16_t entry, norm, root, flags;
  } rows[kTile];
  alignas(4) uint16_t weights[kTile];
  bool hopeless;  // another engine must take the tile
  bool plain;     // every row is cleared and raised, so the arrays are not written

  TSR_DEVICE void write(SplitJob const& job, Tile tile) {
    int const lane = threadIdx.x % 32;
    int64_t const of_b = int64_t(panel_of(job, job.b, tile.batch, tile.column)) * kTile;
    int64_t const of_a = int64_t(panel_of(job, job.a, tile.batch, tile.row)) * kTile;
    // Rows that are not uneven always pass the count of large values in `needs_of`.
    unsigned all = 0;
#pragma unroll
    for (int i = lane; i < kTile; i += 32)
      all |= job.profiles[0][of_a + i].traits | job.profiles[1][of_b + i].traits;
    all = __reduce_or_sync(kWholeWarp, all);
    bool const is_plain = !(all & (kUneven | kShort | kWhole | kSelects | kNonFinite));
    if (lane == 0) plain = is_plain, hopeless = false;
    if (__builtin_expect(is_plain, true)) return;

    bool const is_strict =
        job.stacked ||
        underflow::may_be_masked(job, {tile.batch, tile.row * kTile, tile.column * kTile});
    underflow::Columns columns;
    float roots[4];
    columns.summarise(job.profiles[1] + of_b, job.b.roots + of_b, kSplitStep, roots);
#pragma unroll
    for (int i = 0; i < 4; ++i) weights[32 * i + lane] = rounded_down(columns.weight(roots[i]));
    unsigned traits = 0;
#pragma unroll 2
    for (int i = lane; i < kTile; i += 32) {
      underflow::Row const row =
          underflow::row_of(read_profile(job.profiles[0] + of_a + i), kSplitStep);
      auto const [entry, norm, root, cleared] =
          underflow::needs_of(job, is_strict, row, job.a.roots[of_a + i], columns);
      bool const raises = !((row.traits | columns.traits) & kShort);
      rows[i] = {rounded_up(entry), rounded_up(norm), rounded_down(root),
                 uint16_t(cleared * kCleared | raises * kRaises)};
      traits |= row.traits;
    }
    bool const conflicts = conflict(__reduce_or_sync(kWholeWarp, traits), columns.traits);
    if (lane == 0) hopeless = conflicts;
  }
};

// The underflow check of one warp's part of a tile. The Place gives the tile's notes, the part's
// first row and column, and its blocks of 8 columns. It finds them anew, to spare registers.
template <int Strips, class Place>
struct SplitCheck : Place {
  using Doubts = underflow::Doubts<Strips>;
  using Place::blocks;
  using Place::notes;
  Doubts doubts;

  TSR_DEVICE bool is_plain() const {
    return __builtin_expect(__all_sync(kWholeWarp, notes().plain), true);
  }

  TSR_DEVICE TileNotes::Row own_row(int r) const {
    return notes().rows[Place::row() + 8 * r + own_lane() / 4];
  }

  TSR_DEVICE auto needs() const {
    return [this](int r) {
      auto const [entry, norm, root, flags] = own_row(r);
      return underflow::Needs{widened(entry), widened(norm), widened(root),
                              bool(flags & TileNotes::kCleared)};
    };
  }

  TSR_DEVICE auto weights() const {
    auto const* pairs =
        reinterpret_cast<unsigned const*>(notes().weights + Place::column()) + own_lane() % 4;
    return [pairs](int block) {
      return float2{widened(pairs[4 * block]), widened(pairs[4 * block] >> 16)};
    };
  }

  // Tensor Cores truncate, so their sums are too small by about 2^-24. The engine makes up for that
  // by multiplying every other one by 1 + 2^-23, unless the row's sums may be exact. This has a bit
  // for each of the thread's rows that is raised.
  TSR_DEVICE unsigned raises() const {
    if (is_plain()) return (1 << Doubts::kRows) - 1;
    unsigned bits = 0;
#pragma unroll
    for (int r = 0; r < Doubts::kRows; ++r) bits |= own_row(r).flags / TileNotes::kRaises << r;
    return bits;
  }

  TSR_DEVICE void begin() {
    doubts = {};
    if (!is_plain()) doubts.begin(needs(), weights(), blocks());
  }

  template <int Count, class Size>
  TSR_DEVICE void clear(Size size) {
    doubts.template clear<Count>(size, needs(), weights(),
                                 Count < Doubts::kSums ? Count : blocks());
  }
};

TSR_DEVICE float raised_one(unsigned raises, int row) {
  return __uint_as_float(__float_as_uint(1.f) | (raises >> row & 1));
}

// Adds the slices of a listed tile with a compensated sum, and returns whether `total` then holds
// all of K. A block has `quads` fours of a thread's sums: that `part` of the tile's columns.
// The check then has what any slice cleared of the entries, and what they clear together.
template <int Threads, class Sums, class Check>
TSR_DEVICE bool add_slices(SplitJob const& job, int listed, int slice, int part, int quads,
                           Sums& total, Check& check) {
  constexpr int kCount = Check::Doubts::kSums, kQuads = kCount / 4;
  auto slot = [&](int slice, int quad) {
    return Slot<Threads>(job.slices,
                         (listed * job.slices.slices + slice) * (kQuads + kMostParts / 2) + quad);
  };
  // The slot's last quads have the doubts of each part.
  auto doubts_of = [&](int slice) {
    return reinterpret_cast<unsigned long long*>(slot(slice, kQuads + part / 2).own) + part % 2;
  };
  slot(slice, part * quads).template store<kCount>(total, quads);
  __stcg(doubts_of(slice), check.doubts.entries);
  if (!arrives_last<Threads>(job.slices, listed * kMostParts + part)) return false;
  float rest[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) total[i] = rest[i] = 0;
#pragma unroll 1
  for (int slice = 0; slice < job.slices.slices; ++slice) {
    // Knuth's two-sum, since a slice may be larger than the total so far.
    auto take = [&](int i, float kept) {
      float const sum = total[i] + kept, taken = sum - total[i];
      rest[i] += (total[i] - (sum - taken)) + (kept - taken);
      total[i] = sum;
    };
    slot(slice, part * quads).template load<kCount>(take, quads);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) total[i] += rest[i];

  check.begin();  // so that nothing depends on which slice came last
  if (!check.doubts.remain()) return true;
  uint64_t entries = check.doubts.entries;
#pragma unroll 4
  for (int slice = 0; slice < job.slices.slices; ++slice) entries &= __ldcg(doubts_of(slice));
  check.doubts.entries = entries;
  check.template clear<kCount>([&](int i) { return fabsf(total[i]); });
  if (!check.doubts.remain()) return true;
#pragma unroll
  for (float& size : rest) size = 0;
#pragma unroll 1
  for (int slice = 0; slice < job.slices.slices; ++slice) {
    slot(slice, part * quads)
        .template load<kCount>([&](int i, float kept) { rest[i] += fabsf(kept); }, quads);
  }
  check.template clear<kCount>([&](int i) { return rest[i]; });
  return true;
}

// Ends a warp's turn, and returns whether its sums are the result. `corner` counts entries.
template <int Threads, class Sums, class Check>
TSR_DEVICE bool conclude(SplitJob const& job, Tile corner, int listed, int slice, int part,
                         int quads, Sums& total, Check& check) {
  if (job.slices.slices == 1 && check.is_plain()) return true;
  if (!__any_sync(kWholeWarp, check.notes().hopeless)) {
    if (job.slices.slices == 1) {
      check.template clear<Check::Doubts::kSums>([&](int i) { return fabsf(total[i]); });
    } else if (!add_slices<Threads>(job, listed, slice, part, quads, total, check)) {
      return false;
    }
    if (!check.doubts.remain()) return true;
  }
  int const tile = index_of(job, {corner.batch, corner.row / kTile, corner.column / kTile});
  underflow::give_up(job.given_up, job.tiles, tile, 0);
  __syncwarp();
  return false;
}

}  // namespace tsr
