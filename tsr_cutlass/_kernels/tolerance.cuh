// What scoring and the report both ask of a tile.
#pragma once

#include "scales.cuh"

namespace tsr {

TSR_DEVICE int extent(int size, int panel) { return min(kTile, size - panel * kTile); }

TSR_DEVICE double entries_of(Call const& call, Tile tile) {
  return extent(call.m, tile.row) * extent(call.n, tile.column);
}

TSR_DEVICE double budget(Call const& call, double norm, double entries) {
  return call.tau * norm + call.atol * sqrt(entries);
}

// From the norm of |alpha|*|A|*|B| to that of |alpha|*|A|*|B| + |beta*C|.
TSR_DEVICE double with_c(Call const& call, double size, double norm) {
  return call.c.data ? 2 * size + norm : size;
}

TSR_DEVICE bool meets(Call const& call, int engine, double size, double norm, double entries) {
  double const grade = engine == kSplitEngine  ? kSplitGrade + kNarrowing
                       : engine == kFp64Engine ? kFp64Grade
                                               : kFp32Grade;
  return call.has_tolerance && size * grade * (1 + call.tau) <= budget(call, norm, entries);
}

// What the norm visitor recorded for a tile, in true units.
struct Norms {
  double result, checkpoints;

  TSR_DEVICE Norms(Call const& call, Tile tile) {
    int const rows = blocks_of(extent(call.m, tile.row), kStripRows);
    int const columns = blocks_of(extent(call.n, tile.column), kStepColumns);
    float2 const* slots = call.norms + int64_t(index_of(call, tile)) * kStepsInTile;
    result = checkpoints = 0;
#pragma unroll
    for (int slot = 0; slot < kStepsInTile; ++slot) {
      if (slot / kStepsAcross >= rows || slot % kStepsAcross >= columns) continue;
      result += slots[slot].x, checkpoints += slots[slot].y;
    }
    if (result < 0x1p-126) result = 0;  // squares this small may have been rounded up
    float const unit_a = call.a.units[panel_of(call, call.a, tile.batch, tile.row)];
    float const unit_b = call.b.units[panel_of(call, call.b, tile.batch, tile.column)];
    double const root = norm_root(call.alpha, unit_a, unit_b), unit = double(unit_a) * unit_b;
    result = sqrt(result) / (root * root);
    checkpoints = sqrt(checkpoints) * unit * unit;
  }
};

}  // namespace tsr
