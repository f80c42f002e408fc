// The cast's arithmetic, on one thread's values.
#pragma once

#include "cast_rows.cuh"

namespace tsr::casting {

// One thread's values in one step.
struct Values {
  float x[kRows][kRun];
  unsigned nonzero;  // a bit for each column that is not all zero
  bool some_tiny;
};

// Differs from `magnitude` on purpose, or the compiler would keep those values in registers for
// this rare path.
TSR_DEVICE unsigned unsigned_bits(float x) { return __float_as_uint(x) & 0x7fffffff; }

// The slow path: some value is zero or tiny, or a row's scale is extreme or zero.
TSR_DEVICE void look_closer(Shared& shared, Values& values, int first_row, unsigned k) {
  unsigned columns[kRun] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    int const row = first_row + r;
    unsigned top = 0, least = ~0u;  // less one, so that a zero wraps round
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      unsigned const size = unsigned_bits(values.x[r][i]);
      columns[i] |= size, top = max(top, size), least = min(least, size - 1);
    }
    unsigned const limit = max(shared.tiny_below[row], 1u) - 1;
    if (least < limit) {
      unsigned count = 0;
#pragma unroll
      for (float value : values.x[r]) count += unsigned_bits(value) - 1 < limit;
      atomicAdd(shared.found.tiny + row, count);
      values.some_tiny = true;
    }
    float const boost = shared.boosts[row];
    if (boost == 0 && top)  // its samples are all zero, so its dither follows all of its runs
      atomicAdd(shared.found.digests + row, hash(hash(k / kRun) ^ (top & kKeyedBits)));
#pragma unroll
    for (float& value : values.x[r]) value *= boost;
  }
  values.nonzero = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) values.nonzero |= columns[i] ? 1 << i : 0;
}

// Updates the rows' maxima. Returns whether one of them has certainly overflowed its scale.
TSR_DEVICE bool inspect(Shared& shared, Values& values, int group, unsigned k) {
  PerRow tops = shared.tops[threadIdx.x];
  auto const limits = reinterpret_cast<PerRow const*>(shared.plain_from)[group];
  constexpr unsigned kRange = 26 << 24;  // from the least plain magnitude to 2^16, when scaled
  bool plain = true, overflowed = false;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    unsigned least = ~0u;
#pragma unroll
    for (float value : values.x[r])
      tops.values[r] = max(tops.values[r], magnitude(value)), least = min(least, magnitude(value));
    plain &= least >= limits.values[r];
    overflowed |= max(tops.values[r], kRange) - kRange >= limits.values[r];
  }
  shared.tops[threadIdx.x] = tops;
  values.nonzero = ~0u, values.some_tiny = false;
  if (__builtin_expect(!plain, false)) look_closer(shared, values, group * kRows, k);
  return overflowed;
}

// Rounds a value for the first pass, and gives its part in its column's statistics.
template <Mode M>
TSR_DEVICE float round_value(float x, Scaling scaling, unsigned dither, float& squares,
                             float& variance) {
  float const y = x * scaling.to_grid, weighted = x * scaling.to_unit;
  unsigned const dithered = add_dither(y, dither);
  float const rounded = M == Mode::kStochastic ? __uint_as_float(dithered & ~0u << kDroppedBits)
                                               : __half2float(__float2half_rn(y));
  float const power =
      fmaxf(__uint_as_float(__float_as_uint(y) & 0x7f800000), kGrid<M> * float(kFp16Tiny));
  squares = fmaf(weighted, weighted, squares);
  variance = fabsf(fmaf(rounded, -scaling.grid_to_unit, weighted)) * (power * scaling.grid_to_unit);
  return rounded;
}

// Rounds the values in their grid, and shares their columns' statistics.
template <Mode M>
TSR_DEVICE void round_values(Shared& shared, Values& values, Place place, unsigned k) {
  auto dithers = reinterpret_cast<PerRow const*>(shared.keys)[place.group];
  Scaling scalings[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    scalings[r] = shared.scalings[r][place.group];
    dithers.values[r] = hash(dithers.values[r] + k / kRun);
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    float squares = -0.f, v[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      values.x[r][i] =
          round_value<M>(values.x[r][i], scalings[r], dithers.values[r], squares, v[r]);
      dithers.values[r] *= kDitherStep;
    }
    auto bits = [&](int r) { return __float_as_uint(v[r]); };
    float const peak = __uint_as_float(max(max(bits(0), bits(1)), max(bits(2), bits(3))));
    shared.stats[place.group][place.run + kRuns * i] = {squares, v[0] + v[1] + v[2] + v[3], peak,
                                                        values.nonzero};
  }
}

// The same for values that FP16 holds exactly.
TSR_DEVICE void scale_values(Shared& shared, Values& values, Place place) {
  float squares[kRun] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    Scaling const scaling = shared.scalings[r][place.group];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      float const weighted = values.x[r][i] * scaling.to_unit;
      squares[i] = fmaf(weighted, weighted, squares[i]);
      values.x[r][i] *= scaling.to_grid;
    }
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    shared.stats[place.group][place.run + kRuns * i] = {squares[i], 0, 0, values.nonzero};
}

}  // namespace tsr::casting
