// The first pass's reducing visitor: it keeps each group's least score, with its column, and a
// lower bound on all the others. A group is a thread's columns of a tile, or the whole tile.
#pragma once

#include "common.cuh"

namespace tsr::nearest {

// Replaces a score's last bits.
TSR_DEVICE float tagged(float x, unsigned mask, unsigned tag) {
  return __uint_as_float(__float_as_uint(x) & ~mask | tag);
}

TSR_DEVICE void merge(Record& x, Record other) {
  x.second = fminf(fminf(x.second, other.second), fmaxf(x.least, other.least));
  x.least = fminf(x.least, other.least);
}

template <int N>
TSR_DEVICE Record two_least(float const (&x)[N]) {
  Record found = {tagged(x[0], 7, 0), INFINITY};
#pragma unroll
  for (int i = 1; i < N; ++i) merge(found, {tagged(x[i], 7, i), INFINITY});
  return found;
}

// score(i) is that of the thread's column i, of 8 * Lines. They are laid out in lines of eight, and
// the least of each line and of each position is taken. Any other score than the chosen one is in
// another line or position, so the second least of those bounds it. That takes two minima a score,
// where keeping the two least with a tag would take four operations.
template <int Lines, class Score>
TSR_DEVICE void visit_row(SearchParams const& p, int row, int tile, Score score) {
  float lines[Lines], positions[8];
#pragma unroll
  for (int i = 0; i < 8 * Lines; ++i) {
    float const x = score(i);
    lines[i / 8] = i % 8 ? fminf(lines[i / 8], x) : x;
    positions[i % 8] = i / 8 ? fminf(positions[i % 8], x) : x;
  }
  Record const line = two_least(lines), position = two_least(positions);
  unsigned const own =
      8 * (__float_as_uint(line.least) & 7) + (__float_as_uint(position.least) & 7);
  unsigned const lane = threadIdx.x % 4, column = own / 2 * 8 + 2 * lane + own % 2;
  Record record = {tagged(line.least, 0xff, column), fminf(line.second, position.second)};
  if (p.groups_in_tile == 1) {
#pragma unroll
    for (int lanes = 1; lanes < 4; lanes *= 2) {
      merge(record, {shuffle_xor(record.least, lanes), shuffle_xor(record.second, lanes)});
    }
  }
  if (row < p.queries.rows && lane < p.groups_in_tile) {
    p.records[int64_t(row) * p.groups + tile * p.groups_in_tile + lane] = record;
  }
}

}  // namespace tsr::nearest
