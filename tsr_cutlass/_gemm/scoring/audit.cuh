// For a report: which recovered tiles are sure to meet the tolerance, now that their norms are
// known.
#pragma once

#include <cub/block/block_reduce.cuh>

#include "element_types.cuh"
#include "tolerance.cuh"

namespace tsr::auditing {

TSR_DEVICE double read(Matrix const& x, int64_t offset) {
  if (x.dtype == kFloat64) return static_cast<double const*>(x.data)[offset];
  float value;
  with_real_type(x.dtype, [&](auto type) {
    value = float(static_cast<decltype(type) const*>(x.data)[offset]);
  });
  return value;
}

TSR_DEVICE double column_norm(Product const& params, Matrix const& x, int batch, int first,
                              int rows, int k) {
  int64_t const start = offset_of(x, params.batch, batch, first, k);
  double sum = 0;
  for (int row = 0; row < rows; ++row) {
    double const value = read(x, start + row * x.row_stride);
    sum += value * value + (value ? DBL_MIN : 0);  // so that underflow never looks like zero
  }
  return sqrt(sum);
}

// The same for a panel that was cast, from its statistics.
TSR_DEVICE double column_norm(Product const& params, Operand const& x, int panel, int k) {
  double const unit = x.units[panel];
  return unit * unit * sqrtf(unpack_stats(stats_of(x, panel, params.k)[k]).x);
}

// `top` is the first of the rows that are audited.
TSR_DEVICE double recorded_norm(AuditParams const& params, Tile tile, int top) {
  float const unit_a = params.a.units[panel_of(params, params.a, tile.batch, tile.row)];
  float const unit_b = params.b.units[panel_of(params, params.b, tile.batch, tile.column)];
  int const rows = params.stacked_rows;
  float2 const squares = rows ? stacked_squares(params, tile, rows, top % kTile / rows)
                              : recorded_squares(params, tile);
  return Norms(params, squares, unit_a, unit_b).result;
}

TSR_DEVICE void audit(AuditParams const& params) {
  using Reduce = cub::BlockReduce<double, kUtilityThreads>;
  __shared__ typename Reduce::TempStorage storage[2];
  int const t = threadIdx.x;
  // The report's tiles are those of each stacked matrix. Bands may divide such a tile, and it meets
  // the tolerance if all of its parts do.
  Band const& band = params.band;
  int const height = params.stacked_rows ? params.stacked_rows : kTile;
  int const above = band.first_row / height, end = band.first_row + band.m;
  Tile const own = tile_at(blockIdx.x, blocks_of(end, height) - above, band.tiles_across);
  int const start = (above + own.row) * height, top = max(start, band.first_row);
  int const rows = min(start + height, end) - top;
  Tile const tile = {band.first_matrix + own.batch, top / kTile,
                     band.first_column / kTile + own.column};
  int const index =
      (tile.batch * blocks_of(params.m, height) + above + own.row) * params.tiles_across +
      tile.column;
  int const engine = params.engines ? params.engines[index_of(params, tile)] : params.sole_engine;
  if (engine == kFp16Engine || is_mirrored(params, tile.row, tile.column)) {
    if (t == 0) params.unmet[index] = false;
    return;
  }

  // An engine that runs the visitor tree has left the tile's norm. Any other has left the tile.
  bool const visited = row_of(engine).on_fp16_parts;
  if (visited ? params.raw_only : !params.raw.data) return;
  bool const has_stats =
      visited && !params.stacked_rows && !is_fused(params.a) && !is_fused(params.b);
  double squares = 0, size = 0;
  int const columns = extent(params.n, tile.column), entries = rows * columns;
  for (int i = t; !visited && i < entries; i += kUtilityThreads) {
    int64_t const offset =
        offset_of(params.raw, band.batch, own.batch, top - band.first_row + i / columns,
                  own.column * kTile + i % columns);
    double const value = read(params.raw, offset);
    squares += value * value;
  }
  for (int k = t; !has_stats && k < params.k; k += kUtilityThreads) {
    size += column_norm(params, params.exact_a, tile.batch, top, rows, k) *
            column_norm(params, params.exact_b, tile.batch, tile.column * kTile, columns, k);
  }
  for (int k = t; has_stats && k < params.k; k += kUtilityThreads) {
    size += column_norm(params, params.a, panel_of(params, params.a, tile.batch, tile.row), k) *
            column_norm(params, params.b, panel_of(params, params.b, tile.batch, tile.column), k);
  }
  squares = Reduce(storage[0]).Sum(squares), size = Reduce(storage[1]).Sum(size);
  if (t != 0) return;

  double const norm = visited ? recorded_norm(params, tile, top) : sqrt(squares);
  size = with_c(params, fabs(params.alpha) * size, norm);
  double lost = 0;
  if (params.tolerance.rounds_to_fp32) {
    // An FP64 sum is still stored as float32, and each addition may round to a subnormal step.
    lost += norm * kFp32Rounding;
    if (size > 0)
      lost += kSubnormal * (params.k + 1.) * fmax(fabs(params.alpha), 1.) * sqrt(double(entries));
  }
  bool const met = isfinite(norm) && meets(params, engine, size, norm, entries, lost);
  params.unmet[index] = !met || (top > start && params.unmet[index]);
}

}  // namespace tsr::auditing

TSR_KERNEL(audit, tsr::kUtilityThreads, 1)(TSR_ARGUMENT(tsr::AuditParams) params) {
  tsr::begin_kernel();
  tsr::auditing::audit(params);
}
