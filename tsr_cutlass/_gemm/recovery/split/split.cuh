// The split engine: each value as two FP16 parts, and three products. This is what its Hopper and
// mma.sync kernels share. docs/design/engines.md describes its checks.
#pragma once

#include "entry_size.cuh"
#include "split_k.cuh"

namespace tsr {

// Without a list, it takes every tile that is not mirrored.
TSR_DEVICE int count_tiles(SplitParams const& params) {
  return params.list.length ? __ldca(params.list.length) : params.all_tiles;
}

// Enumerates the lower triangle in bands of kListBand rows: first a band's rectangle, column by
// column, and then its triangle on the diagonal.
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

// For each row of a tile: its Needs in the underflow check, and whether its sums are corrected for
// drift. One warp computes them from the cast's RowProfiles, for the warps that multiply.
struct TileNeeds {
  enum : uint16_t { kCleared = 1, kCorrects = 2 };
  struct alignas(8) Row {
    uint16_t entry, norm, root;  // underflow::Needs, in BF16
    uint16_t flags;
  } rows[kTile];
  alignas(4) uint16_t weights[kTile];  // of the columns, in BF16
  TileParts parts;
  bool needs_fallback;  // another engine must take the tile
  bool plain;           // every row has both flags, so the arrays and `parts` are not written

  TSR_DEVICE void write(SplitParams const& params, Tile tile) {
    int const lane = threadIdx.x % 32;
    // `parts` needs these too. Calling panel_of as well would add about 90 instructions.
    int const in_a = matrix_of(params, params.a, tile.batch),
              in_b = matrix_of(params, params.b, tile.batch);
    int64_t const of_b = int64_t(in_b * params.b.panels + tile.column) * kTile;
    int64_t const of_a = int64_t(in_a * params.a.panels + tile.row) * kTile;
    // A row without kUneven has enough large values to pass the first test in `needs_of`.
    unsigned all = 0;
#pragma unroll
    for (int i = lane; i < kTile; i += 32)
      all |= params.profiles[0][of_a + i].traits | params.profiles[1][of_b + i].traits;
    all = __reduce_or_sync(kWholeWarp, all);
    bool const is_plain = !(all & (kUneven | kFewBits | kWhole | kSelects | kNonFinite));
    if (lane == 0) plain = is_plain, needs_fallback = false;
    if (__builtin_expect(is_plain, true)) return;

    if (lane == 0) {
      parts = {int64_t(in_a) * params.a.rows + tile.row * kTile,
               int64_t(in_b) * params.b.rows + tile.column * kTile};
    }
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
      bool const corrects = !((row.traits | columns.traits) & kFewBits);
      rows[i] = {rounded_up(entry), rounded_up(norm), rounded_down(root),
                 uint16_t(cleared * kCleared | corrects * kCorrects)};
      traits |= row.traits;
    }
    bool const conflicts = conflict(__reduce_or_sync(kWholeWarp, traits), columns.traits);
    if (lane == 0) needs_fallback = conflicts;
  }
};

// The underflow check of one warp's accumulators. The WarpTile gives the tile's needs, the warp's
// first row and column in the tile, and how many blocks of 8 columns it has. It recomputes them at
// each use, to spare registers.
template <int Strips, class WarpTile>
struct SplitCheck : WarpTile {
  using PendingEntries = underflow::PendingEntries<Strips>;
  using WarpTile::blocks;
  using WarpTile::tile_needs;
  PendingEntries pending;

  TSR_DEVICE bool is_plain() const {
    return __builtin_expect(__all_sync(kWholeWarp, tile_needs().plain), true);
  }

  TSR_DEVICE TileNeeds::Row own_row(int r) const {
    return tile_needs().rows[WarpTile::row() + 8 * r + own_lane() / 4];
  }

  TSR_DEVICE auto needs() const {
    return [this](int r) {
      auto const [entry, norm, root, flags] = own_row(r);
      return underflow::Needs{widened(entry), widened(norm), widened(root),
                              bool(flags & TileNeeds::kCleared)};
    };
  }

  TSR_DEVICE auto weights() const {
    auto const* pairs =
        reinterpret_cast<unsigned const*>(tile_needs().weights + WarpTile::column()) +
        own_lane() % 4;
    return [pairs](int block) {
      return float2{widened(pairs[4 * block]), widened(pairs[4 * block] >> 16)};
    };
  }

  // Tensor Cores truncate, so their sums are too small by about 2^-24. To correct that drift, the
  // engine multiplies every other partial sum by 1 + 2^-23, unless the row's sums may be exact.
  // Returns a bit for each of the thread's rows that is corrected.
  TSR_DEVICE unsigned corrects() const {
    if (is_plain()) return (1 << PendingEntries::kRows) - 1;
    unsigned bits = 0;
#pragma unroll
    for (int r = 0; r < PendingEntries::kRows; ++r)
      bits |= own_row(r).flags / TileNeeds::kCorrects << r;
    return bits;
  }

  TSR_DEVICE void begin() {
    pending = {};
    if (!is_plain()) pending.begin(needs(), weights(), blocks());
  }

  // A Count below kSums is exactly the sums in use, so no block need be left out.
  template <int Count = PendingEntries::kSums, class Size>
  TSR_DEVICE void mark_safe(Size size) {
    pending.template clear<Count>(size, needs(), weights(),
                                  Count < PendingEntries::kSums ? Count : blocks());
  }

  // Computes S for each pending entry in turn, and returns whether each S reaches the entry's need.
  // Returns false at once if there are too many, or if the norm is still pending.
  TSR_DEVICE bool clears_singly(SplitParams const& params) const {
    uint64_t left = pending.entries;
    if (__any_sync(kWholeWarp, pending.norm == pending.kPending) ||
        __reduce_add_sync(kWholeWarp, __popcll(left)) > params.most_singles)
      return false;
    while (unsigned const lanes = __ballot_sync(kWholeWarp, left != 0)) {
      unsigned const lane = __ffs(lanes) - 1,
                     sum = __shfl_sync(kWholeWarp, __ffsll(left) - 1, lane);
      if (own_lane() == lane) left &= left - 1;
      int const row = WarpTile::row() + 8 * PendingEntries::row_of(sum) + lane / 4;
      int const column =
          WarpTile::column() + sum / PendingEntries::kInBlock * 8 + lane % 4 * 2 + sum % 2;
      float const need = widened(tile_needs().rows[row].entry);
      float const size = size_of_entry<4>(params, tile_needs().parts, row, column, need);
      if (__any_sync(kWholeWarp, size < need)) return false;
    }
    return true;
  }
};

TSR_DEVICE float drift_factor(unsigned corrects, int row) {
  return __uint_as_float(__float_as_uint(1.f) | (corrects >> row & 1));
}

// The split-K slots of one listed tile. A block computes set number `cut` of the tile's columns,
// which is `quads` float4s for each thread. A slot ends with each set's 64-bit mask of pending
// entries, two to a float4.
template <int Threads>
struct SliceSlots {
  static constexpr int kCount = 64, kQuads = kCount / 4;
  SplitParams const& params;
  int listed, cut, quads;

  TSR_DEVICE Slot<Threads> at(int slice, int quad) const {
    return {params.split_k,
            (listed * params.split_k.slices + slice) * (kQuads + kMostCuts / 2) + quad};
  }
  TSR_DEVICE unsigned long long* pending(int slice) const {
    return reinterpret_cast<unsigned long long*>(at(slice, kQuads + cut / 2).own) + cut % 2;
  }

  // Calls take(i, value) on each slice's sums in turn.
  template <class Take>
  TSR_DEVICE void for_each(Take take) const {
#pragma unroll 1
    for (int slice = 0; slice < params.split_k.slices; ++slice)
      at(slice, cut * quads).template load<kCount>(take, quads);
  }

  // Stores a slice's sums. In the last warp to arrive, `total` becomes the compensated sum of all
  // slices, and an entry is cleared if any slice cleared it.
  template <class Sums, class PendingEntries>
  TSR_DEVICE bool add(int slice, Sums& total, PendingEntries& own) const {
    at(slice, cut * quads).template store<kCount>(total, quads);
    __stcg(pending(slice), own.entries);
    if (!arrives_last<Threads>(params.split_k, listed * kMostCuts + cut)) return false;
    // The norm is tested again, so that nothing depends on which slice came last.
    if (own.norm == own.kPassed) own.norm = own.kPending;
#pragma unroll 4
    for (int other = 0; other < params.split_k.slices; ++other)
      own.entries &= __ldcg(pending(other));
    float error[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) total[i] = error[i] = 0;
    // Knuth's two-sum, since a slice may be larger than the total so far.
    for_each([&](int i, float kept) {
      float const sum = total[i] + kept, taken = sum - total[i];
      error[i] += (total[i] - (sum - taken)) + (kept - taken);
      total[i] = sum;
    });
#pragma unroll
    for (int i = 0; i < kCount; ++i) total[i] += error[i];
    return true;
  }
};

// Ends a warp's work tile: adds the slices, and completes the underflow check. Returns whether
// `total` is the result. `corner` is in elements, not tiles.
template <int Threads, class Sums, class Check>
TSR_DEVICE bool conclude(SplitParams const& params, Tile corner, int listed, int slice, int cut,
                         int quads, Sums& total, Check& check) {
  bool const is_sliced = params.split_k.slices > 1;
  if (!is_sliced && check.is_plain()) return true;
  if (!__any_sync(kWholeWarp, check.tile_needs().needs_fallback)) {
    SliceSlots<Threads> const slots{params, listed, cut, quads};
    if (is_sliced && !slots.add(slice, total, check.pending)) return false;
    // Try to clear what is pending from the total, and then from the sum of the slices' magnitudes.
#pragma unroll 1
    for (int attempt = 0; attempt <= is_sliced && check.pending.remain(); ++attempt) {
      float sizes[slots.kCount];
#pragma unroll
      for (int i = 0; i < slots.kCount; ++i) sizes[i] = attempt ? 0 : fabsf(total[i]);
      if (attempt) slots.for_each([&](int i, float kept) { sizes[i] += fabsf(kept); });
      check.mark_safe([&](int i) { return sizes[i]; });
    }
    if (!check.pending.remain() || check.clears_singly(params)) return true;
  }
  int const tile = index_of(params, {corner.batch, corner.row / kTile, corner.column / kTile});
  underflow::reject(params.rejected, params.tiles, tile, /*strip=*/0);
  __syncwarp();
  return false;
}

}  // namespace tsr
