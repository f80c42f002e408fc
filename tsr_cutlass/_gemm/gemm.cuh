// What all of the GEMM's kernels share: how tiles and panels are numbered, and rows scaled.
//
// A tile is kTile x kTile entries of the result. A panel is a tile's rows of A or its columns of B,
// over all of K. The kernels take B transposed, so they speak of the rows of either operand.
#pragma once

#include "scales.cuh"

namespace tsr {

// Which of an operand's distinct matrices a batch position uses.
TSR_DEVICE int matrix_of(Product const& call, Panels const& x, int position) {
  return batch_offset(call.batch, position, x.index_strides);
}

// A panel's number among all of the operand's panels.
TSR_DEVICE int panel_of(Product const& call, Panels const& x, int position, int panel) {
  return matrix_of(call, x, position) * x.panels + panel;
}

// The offset of one of an operand's distinct matrices in its source.
TSR_DEVICE int64_t origin_of(Batch const& batch, Panels const& x, Matrix const& source,
                             int matrix) {
  int64_t origin = 0;
#pragma unroll 1
  for (int d = 0; d < batch.rank; ++d) {
    if (x.index_strides[d])
      origin += matrix / x.index_strides[d] % batch.shape[d] * source.batch_strides[d];
  }
  return origin;
}

TSR_DEVICE Tile tile_at(Product const& call, int index) {
  return tile_at(index, call.tiles_down, call.tiles_across);
}

TSR_DEVICE int index_of(Product const& call, Tile tile) {
  return (tile.batch * call.tiles_down + tile.row) * call.tiles_across + tile.column;
}

TSR_DEVICE bool is_mirrored(Product const& call, int tile_row, int tile_column) {
  return call.halved && tile_column > tile_row;
}

TSR_DEVICE int length_of(Product const& call, TileList const& list) {
  return list.length ? *list.length : call.tiles;
}

TSR_DEVICE Tile tile_at(Product const& call, TileList const& list, int work_id) {
  return list.indices ? tile_at(call, list.indices[work_id])
                      : rasterize(work_id, call.tiles_down, call.tiles_across, kListBand);
}

// How many of `size` rows or columns lie in that panel.
TSR_DEVICE int extent(int size, int panel) { return min(kTile, size - panel * kTile); }

template <class Sampled>
TSR_DEVICE float guess_of(Sampled row) {
  return __int_as_float(row.guess << 23);
}

TSR_DEVICE bool fits(float top, float root) {
  float const inverse = inverse_root(root);
  return root ? top * inverse * inverse <= float(kHalfMax) : top == 0;
}

// The root that a row is cast with: the guess, unless its true maximum would overflow.
TSR_DEVICE float own_root(float top, float guess) {
  return fits(top, guess) ? guess : root_for(top, kScaledExponent);
}

// How much of K one bit of PanelInfo::occupied covers.
TSR_DEVICE int stretch_of(int k) { return blocks_of(blocks_of(k, 64), 32) * 64; }

// A tile's entries are multiplied by two to this power before they are squared. That puts the
// largest possible product near 1, which leaves room above for C and below for cancellation.
TSR_DEVICE int norm_exponent(double alpha, float unit_a, float unit_b, bool wide) {
  int const biased = __double2hiint(alpha) >> 20 & 0x7ff, limit = wide ? 1022 : 126;
  int const of_units = 2 * (kScaledExponent + exponent_of(unit_a) + exponent_of(unit_b));
  return max(-limit, min((biased ? 1023 - biased : 0) - of_units, limit));
}

}  // namespace tsr
