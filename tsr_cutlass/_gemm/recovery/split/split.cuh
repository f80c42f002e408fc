// The split engine: each value as two FP16 parts, and three products. This is what its Hopper and
// mma.sync kernels share. docs/design/engines.md describes its checks.
#pragma once

#include "split_k.cuh"
#include "underflow.cuh"

namespace tsr {

// Without a list, it takes every tile that is not mirrored.
TSR_DEVICE int count_tiles(SplitParams const& params) {
  return params.list.length ? __ldca(params.list.length) : params.unlisted;
}

// The lower triangle, in bands of rows as `rasterize` has them. Each ends in a small triangle.
TSR_DEVICE Tile in_triangle(int work_id, int side) {
  auto before = [](int row) { return row * (row + 1) / 2; };
  auto row_of = [&](int place) {
    int const row = ((8.f * place + 1) * rsqrtf(8.f * place + 1) - 1) / 2;  // to within one
    return row + (before(row + 1) <= place) - (before(row) > place);
  };
  int const batch = work_id / before(side), within = work_id - batch * before(side);
  int const top = row_of(within) / kListBand * kListBand, height = min(kListBand, side - top);
  int const rest = within - before(top), past = rest - top * height;
  if (past < 0) return {batch, top + rest % height, rest / height};
  int const row = row_of(past);
  return {batch, top + row, top + past - before(row)};
}

TSR_DEVICE Tile listed_tile(SplitParams const& params, int listed) {
  if (params.halved && !params.list.indices) return in_triangle(listed, params.tiles_down);
  return tile_at(params, params.list, listed);
}

// A tile's notes: what each row needs to pass the underflow check, and whether it is corrected for
// drift. One warp computes them from the profiles, for the warps that multiply. Numbers are BF16.
struct TileNotes {
  enum : uint16_t { kCleared = 1, kRaises = 2 };
  struct alignas(8) Row {
    uint16_t entry, norm, root, flags;
  } rows[kTile];
  alignas(4) uint16_t weights[kTile];
  bool needs_fallback;  // another engine must take the tile
  bool plain;           // every row is cleared and raised, so the arrays are not written

  TSR_DEVICE void write(SplitParams const& params, Tile tile) {
    int const lane = threadIdx.x % 32;
    int64_t const of_b = int64_t(panel_of(params, params.b, tile.batch, tile.column)) * kTile;
    int64_t const of_a = int64_t(panel_of(params, params.a, tile.batch, tile.row)) * kTile;
    // Rows that are not uneven always pass the count of large values in `needs_of`.
    unsigned all = 0;
#pragma unroll
    for (int i = lane; i < kTile; i += 32)
      all |= params.profiles[0][of_a + i].traits | params.profiles[1][of_b + i].traits;
    all = __reduce_or_sync(kWholeWarp, all);
    bool const is_plain = !(all & (kUneven | kShort | kWhole | kSelects | kNonFinite));
    if (lane == 0) plain = is_plain, needs_fallback = false;
    if (__builtin_expect(is_plain, true)) return;

    bool const is_strict =
        params.stacked ||
        underflow::may_be_masked(params, {tile.batch, tile.row * kTile, tile.column * kTile});
    underflow::Columns columns;
    float roots[4];
    columns.summarise(params.profiles[1] + of_b, params.b.roots + of_b, kSplitStep, roots);
#pragma unroll
    for (int i = 0; i < 4; ++i) weights[32 * i + lane] = rounded_down(columns.weight(roots[i]));
    unsigned traits = 0;
#pragma unroll 2
    for (int i = lane; i < kTile; i += 32) {
      underflow::Row const row =
          underflow::row_of(read_profile(params.profiles[0] + of_a + i), kSplitStep);
      auto const [entry, norm, root, cleared] =
          underflow::needs_of(params, is_strict, row, params.a.roots[of_a + i], columns);
      bool const raises = !((row.traits | columns.traits) & kShort);
      rows[i] = {rounded_up(entry), rounded_up(norm), rounded_down(root),
                 uint16_t(cleared * kCleared | raises * kRaises)};
      traits |= row.traits;
    }
    bool const conflicts = conflict(__reduce_or_sync(kWholeWarp, traits), columns.traits);
    if (lane == 0) needs_fallback = conflicts;
  }
};

// The underflow check of one warp's part of a tile. The Place gives the tile's notes, the part's
// first row and column, and its blocks of 8 columns. It finds them anew, to spare registers.
template <int Strips, class Place>
struct SplitCheck : Place {
  using PendingEntries = underflow::PendingEntries<Strips>;
  using Place::blocks;
  using Place::notes;
  PendingEntries pending;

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

  // Tensor Cores truncate, so their sums are too small by about 2^-24. The engine "raises" a row to
  // make up for that: it multiplies every other partial sum by 1 + 2^-23, unless the row's sums may
  // be exact. Returns a bit for each of the thread's rows that is raised.
  TSR_DEVICE unsigned raises() const {
    if (is_plain()) return (1 << PendingEntries::kRows) - 1;
    unsigned bits = 0;
#pragma unroll
    for (int r = 0; r < PendingEntries::kRows; ++r)
      bits |= own_row(r).flags / TileNotes::kRaises << r;
    return bits;
  }

  TSR_DEVICE void begin() {
    pending = {};
    if (!is_plain()) pending.begin(needs(), weights(), blocks());
  }

  template <int Count = PendingEntries::kSums, class Size>
  TSR_DEVICE void clear(Size size) {
    pending.template clear<Count>(size, needs(), weights(),
                                  Count < PendingEntries::kSums ? Count : blocks());
  }
};

TSR_DEVICE float raised_one(unsigned raises, int row) {
  return __uint_as_float(__float_as_uint(1.f) | (raises >> row & 1));
}

// The split-K slots of one listed tile. A block computes one `part` of the tile's columns, which is
// `quads` float4s for each thread. A slot ends with each part's pending entries.
template <int Threads>
struct SliceSlots {
  static constexpr int kCount = 64, kQuads = kCount / 4;
  SplitParams const& params;
  int listed, part, quads;

  TSR_DEVICE Slot<Threads> at(int slice, int quad) const {
    return {params.split_k,
            (listed * params.split_k.slices + slice) * (kQuads + kMostParts / 2) + quad};
  }
  TSR_DEVICE unsigned long long* pending(int slice) const {
    return reinterpret_cast<unsigned long long*>(at(slice, kQuads + part / 2).own) + part % 2;
  }

  // Calls take(i, value) on each slice's sums in turn.
  template <class Take>
  TSR_DEVICE void for_each(Take take) const {
#pragma unroll 1
    for (int slice = 0; slice < params.split_k.slices; ++slice)
      at(slice, part * quads).template load<kCount>(take, quads);
  }

  // Stores a slice's sums. In the last warp to arrive, `total` becomes the compensated sum of all
  // slices, and an entry is cleared if any slice cleared it.
  template <class Sums, class PendingEntries>
  TSR_DEVICE bool add(int slice, Sums& total, PendingEntries& left) const {
    at(slice, part * quads).template store<kCount>(total, quads);
    __stcg(pending(slice), left.entries);
    if (!arrives_last<Threads>(params.split_k, listed * kMostParts + part)) return false;
    left.norm = left.needs_norm;  // so that nothing depends on which slice came last
#pragma unroll 4
    for (int other = 0; other < params.split_k.slices; ++other)
      left.entries &= __ldcg(pending(other));
    float rest[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) total[i] = rest[i] = 0;
    // Knuth's two-sum, since a slice may be larger than the total so far.
    for_each([&](int i, float kept) {
      float const sum = total[i] + kept, taken = sum - total[i];
      rest[i] += (total[i] - (sum - taken)) + (kept - taken);
      total[i] = sum;
    });
#pragma unroll
    for (int i = 0; i < kCount; ++i) total[i] += rest[i];
    return true;
  }
};

// Ends a warp's work tile: adds the slices, and completes the underflow check. Returns whether
// `total` is the result. `corner` counts entries.
template <int Threads, class Sums, class Check>
TSR_DEVICE bool conclude(SplitParams const& params, Tile corner, int listed, int slice, int part,
                         int quads, Sums& total, Check& check) {
  bool const is_sliced = params.split_k.slices > 1;
  if (!is_sliced && check.is_plain()) return true;
  if (!__any_sync(kWholeWarp, check.notes().needs_fallback)) {
    SliceSlots<Threads> const slots{params, listed, part, quads};
    if (is_sliced && !slots.add(slice, total, check.pending)) return false;
    // Try to clear what is pending from the total, and then from the sum of the slices' magnitudes.
#pragma unroll 1
    for (int look = 0; look <= is_sliced && check.pending.remain(); ++look) {
      float sizes[slots.kCount];
#pragma unroll
      for (int i = 0; i < slots.kCount; ++i) sizes[i] = look ? 0 : fabsf(total[i]);
      if (look) slots.for_each([&](int i, float kept) { sizes[i] += fabsf(kept); });
      check.clear([&](int i) { return sizes[i]; });
    }
    if (!check.pending.remain()) return true;
  }
  int const tile = index_of(params, {corner.batch, corner.row / kTile, corner.column / kTile});
  underflow::reject(params.rejected, params.tiles, tile, 0);
  __syncwarp();
  return false;
}

}  // namespace tsr
