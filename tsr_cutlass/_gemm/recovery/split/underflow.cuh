// The split engine's underflow check. docs/design/engines.md gives the argument, and
// reference/underflow.py the same check in NumPy.
//
// Row profiles bound what FP16's range can cost an entry. That loss must be a small fraction of the
// entry's S = |A|*|B|, and over a warp's entries a smaller fraction of the norm of S. The least S
// that allows it is the entry's "need". The engine's partial sums bound S from below, and "clear"
// an entry when they reach its need. All values are in the rows' and columns' scaled units.
#pragma once

#include "profile.cuh"

namespace tsr::underflow {

// One row's RowProfile, or the worst of each field over a tile's columns.
struct Row {
  float top, sum;                // the largest magnitude, and the sum of them all
  float step;                    // the most that one tiny value loses
  float tiny_loss, tinier_loss;  // the total for those below kSplitTiny, and below kSplitTinier
  float large;                   // how many values reach kLargeValue
  unsigned occupied;             // a bit for each stretch of K that is not all zero
  unsigned traits;               // see profile.cuh
};

TSR_DEVICE Row row_of(RowProfile const& x, float step) {
  return {widened(x.top),           widened(x.sum),   step,       widened(x.tiny) * step,
          widened(x.tinier) * step, widened(x.large), x.occupied, x.traits};
}

// A root is the square root of a row's or column's scale: see scales.cuh.
struct Columns : Row {
  float least_root, unit;  // of those that are not zero: the least root, and the largest

  // Run by one warp, whose lanes each take four columns. It writes those columns' `roots`.
  TSR_DEVICE void summarise(RowProfile const* profiles, float const* all_roots, float own_step,
                            float (&roots)[4]) {
    int const lane = threadIdx.x % 32;
    *static_cast<Row*>(this) = {0, 0, own_step, 0, 0, INFINITY, 0, 0}, least_root = INFINITY,
    unit = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Row const x = row_of(read_profile(profiles + 32 * i + lane), step);
      roots[i] = all_roots[32 * i + lane];
      top = fmaxf(top, x.top), sum = fmaxf(sum, x.sum), unit = fmaxf(unit, roots[i]);
      tiny_loss = fmaxf(tiny_loss, x.tiny_loss), tinier_loss = fmaxf(tinier_loss, x.tinier_loss);
      occupied |= x.occupied, traits |= x.traits;
      if (x.top != 0) large = fminf(large, x.large), least_root = fminf(least_root, roots[i]);
    }
    top = warp_max(top), sum = warp_max(sum), unit = warp_max(unit);
    tiny_loss = warp_max(tiny_loss), tinier_loss = warp_max(tinier_loss);
    large = warp_min(large), least_root = warp_min(least_root);
    occupied = __reduce_or_sync(kWholeWarp, occupied);
    traits = __reduce_or_sync(kWholeWarp, traits);
  }

  // A column's scale over the largest. Only a zero column's is zero.
  TSR_DEVICE float weight(float root) const {
    return root ? fmaxf(weight_of(root, unit), 0x1p-100f) : 0;
  }
};

// The S that a row's entries need.
struct Needs {
  float entry;   // each of them
  float norm;    // as their root mean square, together with the warp's other rows
  float root;    // of the row's scale, or zero if it takes no part in the norm
  bool cleared;  // both needs are known to be met
};

TSR_DEVICE float loss_of(Row const& a, Row const& b, float of_a, float of_b) {
  if (!(a.occupied & b.occupied)) return 0;  // no two of their values meet
  return fminf(of_a * b.top, a.step * b.sum) + fminf(of_b * a.top, b.step * a.sum);
}

// The S at which one entry's loss is within the smaller fraction, that of the norm.
TSR_DEVICE float strict_need(Row const& a, Row const& b) {
  return loss_of(a, b, a.tiny_loss, b.tiny_loss) * float(kNormNeed);
}

// Whether C may make some of a tile's results inf or NaN. Only a row or a column, such as a bias,
// is cheap enough to read. Run by one warp. `corner` is in elements.
TSR_DEVICE bool may_be_masked(Gemm const& params, Tile corner) {
  Matrix const& c = params.c;
  if (!c.data || (c.row_stride && c.column_stride)) return c.data;
  int const length = c.row_stride ? params.m - corner.row : params.n - corner.column;
  int64_t const first = offset_of(c, params.batch, corner.batch, corner.row, corner.column);
  bool is_ordinary = true;
#pragma unroll
  for (int i = 0; i < kTile; i += 32) {
    int64_t const at =
        first + min(i + int(threadIdx.x % 32), length - 1) * (c.row_stride + c.column_stride);
    float const value = c.dtype == kFloat64 ? static_cast<double const*>(c.data)[at]
                                            : static_cast<float const*>(c.data)[at];
    is_ordinary &= fabsf(value * float(params.beta)) < float(kSafeResult);
  }
  return !__all_sync(kWholeWarp, is_ordinary);
}

// The promise may be about some of a tile's entries alone: those of one stacked matrix, or those
// that stay finite. A norm over all of them is then no use, so the check `is_strict`: it holds each
// entry to the smaller fraction.
TSR_DEVICE Needs needs_of(Gemm const& params, bool is_strict, Row const& a, float root,
                          Columns const& b) {
  float const need = strict_need(a, b), k = __int2float_ru(params.k);
  // By pigeonhole, both are large at a.large + b.large - K places or more. That clears dense data.
  bool const cleared =
      need == 0 || need <= (a.large + b.large - k) * float(kLargeValue * kLargeValue);
  float const scale = root * b.unit;
  bool const may_overflow = !(scale * fabsf(float(params.alpha)) * scale * k <
                              float(kSafeResult / (kHalfMax * kHalfMax)));
  if (is_strict || may_overflow) return {cleared ? 0 : need, 0, 0, cleared};
  float const entry = loss_of(a, b, a.tinier_loss, b.tinier_loss) * float(kEntryNeed);
  return {cleared ? 0 : entry, need, root, cleared};
}

// The entries that a thread has yet to clear. Its 64 sums lie as an MMA leaves them: in blocks of 8
// columns by `Strips` times 16 rows, of which only the first `blocks` may be in use.
//
// needs(r) gives the Needs of its row r, and weights(block) the weights of its two columns there.
template <int Strips>
struct PendingEntries {
  static constexpr int kSums = 64, kRows = 2 * Strips, kInBlock = 2 * kRows;
  static constexpr int kBlocks = kSums / kInBlock;
  static constexpr TSR_DEVICE int row_of(int sum) { return sum % kInBlock / 2; }

  uint64_t entries = 0;                                      // a bit for each sum
  enum { kNotNeeded, kPassed, kPending } norm = kNotNeeded;  // its test. The same in all lanes

  TSR_DEVICE bool remain() const {
    return __any_sync(kWholeWarp, entries != 0 || norm == kPending);
  }

  template <class NeedsOf, class Weights>
  TSR_DEVICE void begin(NeedsOf needs, Weights weights, int blocks) {
    constexpr unsigned kEvenSums = 0x55555555 >> (32 - kInBlock);
    unsigned rows = 0;
    bool cleared = true, has_norm = false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      Needs const own = needs(r);
      rows |= own.entry != 0 ? 3 << 2 * r : 0;
      cleared &= own.cleared, has_norm |= !own.cleared && own.norm != 0;
    }
    entries = 0, norm = kNotNeeded;
    if (__all_sync(kWholeWarp, cleared)) return;
    unsigned any_live = 0;  // a warp with only zero columns has nothing to check
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      float2 const w = block < blocks ? weights(block) : float2{};
      unsigned const live = (w.x != 0 ? kEvenSums : 0) | (w.y != 0 ? 2 * kEvenSums : 0);
      entries |= uint64_t(rows & live) << block * kInBlock, any_live |= live;
    }
    if (__any_sync(kWholeWarp, has_norm) && __any_sync(kWholeWarp, any_live)) norm = kPending;
  }

  // size(i) is at most the S of sum i, for each of the first Count.
  template <int Count, class Size, class NeedsOf, class Weights>
  TSR_DEVICE void clear(Size size, NeedsOf needs, Weights weights, int blocks = Count / kInBlock) {
    if (__any_sync(kWholeWarp, entries != 0)) clear_entries<Count>(size, needs);
    if (__any_sync(kWholeWarp, norm == kPending))
      norm = norm_suffices<Count>(size, needs, weights, blocks) ? kPassed : kPending;
  }

 private:
  template <int Count, class Size, class NeedsOf>
  TSR_DEVICE void clear_entries(Size size, NeedsOf needs) {
    float need[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) need[r] = needs(r).entry;
    unsigned lacking[2] = {};  // the signs of the differences
#pragma unroll
    for (int i = Count - 1; i >= 0; --i)
      lacking[i / 32] =
          __funnelshift_l(__float_as_uint(size(i) - need[row_of(i)]), lacking[i / 32], 1);
    entries &= lacking[0] | uint64_t(lacking[1]) << 32;
  }

  template <int Count, class Size, class NeedsOf, class Weights>
  TSR_DEVICE bool norm_suffices(Size size, NeedsOf needs, Weights weights, int blocks) const {
    constexpr float kLeast = 0x1p-30f;  // a lower clamp, so that no square underflows
    float squares[kRows] = {}, columns = 0;
#pragma unroll
    for (int block = 0; block < Count / kInBlock; ++block) {
      float2 const w = block < blocks ? weights(block) : float2{};
      columns = fmaf(w.x, w.x, fmaf(w.y, w.y, columns));
#pragma unroll
      for (int i = block * kInBlock; i < (block + 1) * kInBlock; ++i) {
        float const weighted = size(i) * (i % 2 ? w.y : w.x);
        squares[row_of(i)] = fmaf(weighted, weighted, squares[row_of(i)]);
      }
    }
    float unit = 0, surplus = 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r) unit = fmaxf(unit, needs(r).root);
    unit = warp_max(unit), columns += kLeast * kLeast;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      Needs const own = needs(r);
      float const w = weight_of(own.root, unit), need = own.norm ? fmaxf(w * own.norm, kLeast) : 0;
      surplus += squares[r] * w * w - need * need * columns;
    }
    return __all_sync(kWholeWarp, warp_sum(surplus) >= 0);
  }
};

// Marks one strip of a tile as rejected. The first to do so lists the tile for the fallback engine.
TSR_DEVICE void reject(Rejected const& to, int tiles, int tile, int strip) {
  unsigned lane;  // read again, so that it holds no register through the mainloop
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  if (lane || atomicOr(to.strips + tile, 1 << strip)) return;
  int const engine = to.fallbacks ? to.fallbacks[tile] : to.fallback;
  if (to.engines) to.engines[tile] = engine;
  to.lists.indices[int64_t(engine - 1) * tiles + atomicAdd(to.lists.lengths + engine, 1)] = tile;
}

}  // namespace tsr::underflow
