// A tile's norms and its tolerance, for scoring and for the report's audit.
#pragma once

#include "engines.cuh"
#include "stats.cuh"

namespace tsr {

TSR_DEVICE double entries_of(Judged const& params, Tile tile) {
  return extent(params.m, tile.row) * extent(params.n, tile.column);
}

TSR_DEVICE double budget(Judged const& params, double norm, double entries) {
  return params.tolerance.tau * norm + params.tolerance.atol * sqrt(entries);
}

// From the norm of |alpha|*|A|*|B| to that of |alpha|*|A|*|B| + |beta*C|.
TSR_DEVICE double with_c(Judged const& params, double size, double norm) {
  return params.c.data ? 2 * size + norm : size;
}

// `lost` is any error that does not scale with `size`.
TSR_DEVICE bool meets(Judged const& params, int engine, double size, double norm, double entries,
                      double lost = 0) {
  EngineRow const row = row_of(engine);
  double const error_bound = row.base + blocks_of(params.k, row.every) * row.growth;
  return params.tolerance.stated &&
         (size * error_bound + lost) * (1 + params.tolerance.tau) <= budget(params, norm, entries);
}

// Sums what the norm visitor recorded for a tile: the slots of every `Lanes`-th strip from `lane`
// on.
template <int Lanes = 1>
TSR_DEVICE float2 recorded_squares(Judged const& params, Tile tile, int lane = 0,
                                   bool reads = true) {
  int const rows = reads ? blocks_of(extent(params.m, tile.row), kStripRows) : 0;
  int const columns = blocks_of(extent(params.n, tile.column), kStepColumns);
  float2 const* slots =
      params.norms + int64_t(index_of(params, tile)) * kStepsInTile + lane * kStepsAcross;
  float2 sums = {};
#pragma unroll
  for (int i = 0; i < kStepsInTile / Lanes; ++i) {
    int const row = i / kStepsAcross * Lanes, column = i % kStepsAcross;
    bool const written = row + lane < rows && column < columns;
    float2 const part = written ? slots[row * kStepsAcross + column] : float2{};
    sums.x += part.x, sums.y += part.y;
  }
  return sums;
}

// The same for one of the matrices, of `rows` each, that are stacked in a tile.
TSR_DEVICE float2 stacked_squares(Judged const& params, Tile tile, int rows, int matrix) {
  int const strips = rows / kStripRows,
            columns = blocks_of(extent(params.n, tile.column), kStepColumns);
  float2 const* slots = params.norms + int64_t(index_of(params, tile)) * kStepsInTile +
                        matrix * strips * kStepsAcross;
  float2 sums = {};
#pragma unroll 4
  for (int i = 0; i < strips * kStepsAcross; ++i) {
    float2 const part = i % kStepsAcross < columns ? slots[i] : float2{};
    sums.x += part.x, sums.y += part.y;
  }
  return sums;
}

// The same in true units, given those of the tile's panels.
struct Norms {
  double result, checkpoints;

  TSR_DEVICE Norms(Judged const& params, float2 squares, float unit_a, float unit_b) {
    if (squares.x < 0x1p-126f) squares.x = 0;  // squares this small may have been rounded up
    double const unit = double(unit_a) * unit_b;
    result = sqrtf(squares.x) *
             wide_power_of_two(-norm_exponent(params.alpha, unit_a, unit_b, params.tolerance.wide));
    checkpoints = sqrtf(squares.y) * unit * unit;
  }
};

}  // namespace tsr
