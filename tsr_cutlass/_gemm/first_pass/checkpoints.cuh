// The part of the underflow check that runs inside the first pass: see underflow_check.cuh.
//
// No running sum exceeds its entry's |A|*|B| in size. So an entry is safe, or "cleared", once its
// sum reaches the entry's need at any checkpoint. The scoring kernel checks only the tiles that
// still have pending entries.
#pragma once

#include "split_k.cuh"

namespace tsr {

constexpr int kTouchedPanels = 3;  // by a block: one of A, and one or two of B

// Each of the first lanes finds where the cast has marked one of those panels as uneven, or null.
TSR_DEVICE int const* find_uneven(FirstPassParams const& params, Tile corner) {
  int const lane = own_lane();
  Operand const& x = lane ? params.summing.b : params.summing.a;
  int const panel = lane ? corner.column / kTile + lane - 1 : corner.row / kTile;
  if (!params.cleared || panel >= x.panels) return nullptr;
  return &x.infos[panel_of(params, x, corner.batch, panel)].uneven;
}

// The entries not yet cleared, among a warp's 16 rows by Width columns. Values are in the cast's
// stored units.
template <int Width>
struct PendingEntries {
  static constexpr int kInStep = kStepColumns / 2, kWords = Width / 2 / 32;

  unsigned sums[4] = {};  // a bit for each of the thread's sums that is not cleared yet
  float needs[2] = {};    // of its two rows
  int uneven;             // in some lane, if one of its panels is. Or else nothing is checked
  bool begun = false;

  TSR_DEVICE explicit PendingEntries(int const* const (&marks)[kTouchedPanels]) {
    int const* const mark = marks[min(own_lane(), kTouchedPanels - 1)];
    uneven = mark ? __ldcg(mark) : 0;
  }

  TSR_DEVICE bool matter() const { return __any_sync(kWholeWarp, uneven); }

  template <class Sums>
  TSR_DEVICE void clear(FirstPassParams const& params, Tile corner, Sums const& running) {
    if (!__any_sync(kWholeWarp, begun)) begin(params, corner);
    if (!__any_sync(kWholeWarp, sums[0] | sums[1] | sums[2] | sums[3])) return;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      unsigned lacking = 0;  // the signs of the differences
#pragma unroll
      for (int i = 32 * word + 31; i >= 32 * word; --i)
        lacking =
            __funnelshift_l(__float_as_uint(fabsf(running(i)) - needs[i / 2 % 2]), lacking, 1);
      sums[word] &= lacking;
    }
  }

  // An entry is cleared if any slice of K clears it.
  template <int Threads>
  TSR_DEVICE void keep(Slot<Threads> slot) const {
    if (matter()) __stcg(reinterpret_cast<uint4*>(slot.own), {sums[0], sums[1], sums[2], sums[3]});
  }
  template <int Threads>
  TSR_DEVICE void merge(Slot<Threads> slot) {
    if (!matter()) return;
    uint4 const kept = __ldcg(reinterpret_cast<uint4 const*>(slot.own));
    sums[0] &= kept.x, sums[1] &= kept.y, sums[2] &= kept.z, sums[3] &= kept.w;
  }

  // Sets a bit in the tile's `cleared` word for each of the strip's steps that has nothing pending.
  TSR_DEVICE void record(FirstPassParams const& params, Tile corner) const {
    unsigned uncleared = 0;
#pragma unroll
    for (int step = 0; step < Width / kStepColumns; ++step)
      uncleared |= (sums[step / 2] >> step % 2 * kInStep & 0xffff) ? 1 << step : 0;
    uncleared = __reduce_or_sync(kWholeWarp, uncleared);
    int const step = own_lane(), column = corner.column + step * kStepColumns;
    if (step * kStepColumns >= params.width || column >= params.n || corner.row >= params.m) return;
    int const bit =
        column % kTile / kStepColumns * (kTile / kStripRows) + corner.row % kTile / kStripRows;
    int const tile = index_of(params, {corner.batch, corner.row / kTile, column / kTile});
    if (!(uncleared >> step & 1)) atomicOr(params.cleared + tile, 1 << bit);
  }

 private:
  // The largest stored magnitude among some rows, and the most tiny values.
  struct Worst {
    float top = 0;
    int tiny = 0;

    TSR_DEVICE void see(Operand const& x, int first_panel, unsigned row) {
      int64_t const slot = int64_t(first_panel) * kTile + row;
      float const inverse = inverse_root(x.roots[slot]);
      top = fmaxf(top, x.infos[first_panel + row / kTile].maxima[row % kTile] * inverse * inverse);
      tiny = max(tiny, x.tiny[slot]);
    }
  };

  TSR_DEVICE void begin(FirstPassParams const& params, Tile corner) {
    Operand const &a = params.summing.a, &b = params.summing.b;
    int const lane = own_lane(), width = min(params.width, params.n - corner.column);
    begun = true;
    if (corner.row >= params.m || width <= 0) return;
    Worst rows[2], columns;
    int const of_a = panel_of(params, a, corner.batch, 0),
              of_b = panel_of(params, b, corner.batch, 0);
    rows[0].see(a, of_a, corner.row + lane / 4), rows[1].see(a, of_a, corner.row + lane / 4 + 8);
#pragma unroll 4
    for (int i = 0; i < Width; i += 32)
      columns.see(b, of_b, corner.column + min(i + lane, width - 1));
    columns = {warp_max(columns.top), __reduce_max_sync(kWholeWarp, columns.tiny)};
    // A row is rounded in a scale that is up to kSharedRoot squared times its stored one.
    float const per_tiny = params.summing.need_per_tiny * float(kSharedRoot * kSharedRoot);
#pragma unroll
    for (int r = 0; r < 2; ++r)
      needs[r] = per_tiny * (rows[r].tiny * columns.top + columns.tiny * rows[r].top);

    // Each block of eight columns has four of the thread's sums: two columns in each row.
    int const first = blocks_of(width - lane % 4 * 2, 8),
              second = blocks_of(width - lane % 4 * 2 - 1, 8);
    auto below = [](int blocks) { return __funnelshift_lc(~0u, 0, max(4 * blocks, 0)); };
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      sums[word] = (below(first - 8 * word) & 0x55555555) | (below(second - 8 * word) & 0xaaaaaaaa);
  }
};

}  // namespace tsr
