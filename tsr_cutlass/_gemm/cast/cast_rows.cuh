// The shared memory of one block of the cast: how each row is scaled, and what was found in it.
#pragma once

#include "cast_source.cuh"
#include "dither.cuh"

namespace tsr::casting {

enum class Mode { kStochastic, kNearest };

// All that decides how a row is rounded.
struct alignas(8) Rounding {
  float root;
  unsigned key;
};

// What a block finds in its steps.
struct Findings {
  unsigned maxima[kTile];  // not negative, so their bits order as integers do
  unsigned tiny[kTile];    // the non-zero values whose error is no longer relative to them
  unsigned digests[kTile];
  unsigned occupied, commonest, uneven;

  TSR_DEVICE void clear() {
    if (int const t = opaque(threadIdx.x); t < kTile)
      maxima[t] = tiny[t] = digests[t] = occupied = commonest = uneven = 0;
  }
};

// A row's factors, which are powers of two. The first pass's statistics are in the panel's unit.
struct alignas(16) Scaling {
  float to_grid;  // in which it is rounded
  float to_unit, grid_to_unit, grid_to_stored;
};

using PerRow = Packed<unsigned, kRows>;

// One k's statistics X, V and W over some rows: see docs/design/bound.md. V and W still lack the
// factor kHalfSpacing.
struct alignas(16) Column {
  float squares, variance, peak;
  unsigned nonzero;  // as Values has it

  // Where two stacked matrices meet, it keeps the larger value instead of the sum, so that a tile's
  // bound holds for each matrix in it.
  TSR_DEVICE void merge(Column other, bool border = false) {
    squares = border ? maximum(squares, other.squares) : squares + other.squares;
    variance = border ? maximum(variance, other.variance) : variance + other.variance;
    peak = fmaxf(peak, other.peak), nonzero |= other.nonzero;
  }
};

struct Shared {
  // [run + kRuns * i], padded against bank conflicts.
  Column stats[kRowGroups][kCastDepth + 1];
  Scaling scalings[kRows][kRowGroups];
  alignas(16) unsigned keys[kTile];
  alignas(16) unsigned plain_from[kTile];  // the least `magnitude` that needs no closer look
  unsigned tiny_below[kTile];
  float boosts[kTile];    // a first factor, where the others would lie outside FP32's range
  PerRow tops[kThreads];  // each thread's largest `magnitude`s, for which it has no registers
  Findings found;
  bool again;  // the scales are no longer guesses
};

// Twice the bits of |x|. These order as the magnitudes do, with NaN last.
TSR_DEVICE unsigned magnitude(float x) { return 2 * __float_as_uint(x); }

// The largest of a panel's roots. Each warp finds it for itself.
template <class RootOf>
TSR_DEVICE float unit_of(RootOf root_of) {
  unsigned largest = 0;
#pragma unroll
  for (int i = 0; i < kTile; i += 32)
    largest = max(largest, __float_as_uint(root_of(i + threadIdx.x % 32)));
  largest = __reduce_max_sync(kWholeWarp, largest);
  return largest ? __uint_as_float(largest) : 1;
}

// Rows of similar size are stored with the panel's scale, which keeps the checkpoints' bound tight.
TSR_DEVICE float stored_root(float root, float unit) {
  return root * float(kSharedRoot) >= unit ? unit : root;
}

// Times 2^-112, FP16's subnormals line up with FP32's, so the 13 bits to drop are always the
// lowest.
template <Mode M>
constexpr float kGrid = M == Mode::kStochastic ? 0x1p-112f : 1;

// Either half of the block may call it. One block per panel `records` the roots and the unit.
template <Mode M>
TSR_DEVICE void set_scales(Shared& shared, Rounding const (&rows)[kTile], Panel const& panel,
                           bool records) {
  constexpr float kLeastPlainRoot = 0x1p-60f, kLargestPlainRoot = 0x1p18f;
  unsigned const t = unsigned(opaque(threadIdx.x)) % kTile;
  auto const [own, key] = rows[t];
  float const unit = unit_of([&](int row) { return rows[row].root; });
  float const root = own * float(kSharedRoot);
  bool const plain = root >= kLeastPlainRoot && root <= kLargestPlainRoot;
  // Between them the two factors make the inverse of the scale.
  float const inverse = inverse_root(root), most = fminf(inverse, 1 / kLeastPlainRoot);
  float const rest = plain ? inverse : fmaxf(inverse * kLeastPlainRoot, 1);
  float const weight = weight_of(root, unit);
  float const stored = weight >= 1 ? weight : float(kSharedRoot * kSharedRoot);
  unsigned const tiny = magnitude(float(kFp16Tiny) * root * root);
  shared.scalings[t % kRows][t / kRows] = {rest * rest * kGrid<M>, rest * rest * weight,
                                           weight / kGrid<M>, stored / kGrid<M>};
  shared.keys[t] = key, shared.tiny_below[t] = tiny / 2;
  shared.plain_from[t] = plain ? tiny : ~0u, shared.boosts[t] = plain ? 1 : most * most;
  if (!records) return;
  panel.operand.roots[panel.slot(t)] = stored_root(own, unit);
  if (t == 0) panel.operand.units[panel.number] = unit;
}

}  // namespace tsr::casting
