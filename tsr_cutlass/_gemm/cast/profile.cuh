// What the split engine must know of each operand row: its RowProfile, and the traits in that.
#pragma once

#include "gemm.cuh"

namespace tsr {

// BF16, for numbers that are not negative.
TSR_DEVICE uint16_t rounded_up(float x) { return (__float_as_uint(x) + 0xffff) >> 16; }
TSR_DEVICE uint16_t rounded_down(float x) { return __float_as_uint(x) >> 16; }
TSR_DEVICE float widened(uint16_t x) { return __uint_as_float(unsigned(x) << 16); }

TSR_DEVICE RowProfile read_profile(RowProfile const* from) {
  uint4 const words = *reinterpret_cast<uint4 const*>(from);
  static_assert(sizeof words == sizeof(RowProfile));
  RowProfile profile;
  memcpy(&profile, &words, sizeof words);
  return profile;
}

constexpr unsigned kLastByte = 0xff;

// Of a row that is not all zero. `fractions` is the OR of its values' bits, and it `has_one` if no
// other value is non-zero.
TSR_DEVICE unsigned traits_of(unsigned fractions, bool has_tiny, bool has_one, bool is_whole) {
  constexpr unsigned kFraction = (1 << 23) - 1, kBelowHigh = (1 << 13) - 1;
  bool const has_few_bits = !(fractions & kLastByte), is_inexact = fractions & 1 || has_tiny;
  unsigned const own = (has_few_bits ? kFewBits : 0) | (is_inexact ? kInexact : 0) |
                       (has_one && !(fractions & kFraction) ? kSelects : 0);
  if (!is_whole) return own;
  return own | kWhole | (is_inexact ? kWholeInexact : 0) |
         (fractions & kBelowHigh ? kWholeWide : 0);
}

// Whether rows with the first traits and columns with the second need an engine that holds every
// bit and every value of FP32.
TSR_DEVICE bool conflict(unsigned a, unsigned b) {
  auto one_way = [](unsigned x, unsigned y) {
    return (x & kSelects && y & kInexact) || (x & kWhole && y & kWholeInexact);
  };
  return one_way(a, b) || one_way(b, a) || a & b & kWholeWide || (a | b) & kNonFinite;
}

}  // namespace tsr
