// Which scores dropout keeps. The choice is that of PyTorch's memory-efficient kernels, so either
// side's backward pass suits the other's forward pass: score n of the whole (batch, head, query,
// key) array has the word n + offset of the seed's Philox4x32-10 stream.
#pragma once

#include "common.cuh"

namespace tsr::attention {

TSR_DEVICE uint4 philox(uint64_t seed, uint64_t counter) {
  uint4 x = {unsigned(counter), unsigned(counter >> 32), 0, 0};
  uint2 key = {unsigned(seed), unsigned(seed >> 32)};
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    uint64_t const first = uint64_t(x.x) * 0xD2511F53u, second = uint64_t(x.z) * 0xCD9E8D57u;
    x = {unsigned(second >> 32) ^ x.y ^ key.x, unsigned(second),
         unsigned(first >> 32) ^ x.w ^ key.y, unsigned(first)};
    key.x += 0x9E3779B9u, key.y += 0xBB67AE85u;
  }
  return x;
}

// A bit for each of 16 neighbouring scores.
TSR_DEVICE unsigned kept_run(Dropout const& dropout, uint64_t first) {
  auto read = [&](uint64_t word) {
    return dropout.is_indirect ? *reinterpret_cast<uint64_t const*>(word) : word;
  };
  uint64_t const seed = read(dropout.seed), start = read(dropout.offset) + first;
  unsigned const skipped = start % 4, least = dropout.least_kept;
  unsigned bits = 0;
#pragma unroll 2
  for (int i = 0; i < 4 + (skipped > 0); ++i) {
    uint4 const x = philox(seed, start / 4 + i);
    bits |= ((x.x >= least) | (x.y >= least) << 1 | (x.z >= least) << 2 | (x.w >= least) << 3)
            << 4 * i;
  }
  return bits >> skipped & 0xffff;
}

// A bit for each of a thread's 32 accumulators. Its warp's 16 x 64 scores begin at that query and
// key, and have keys for rows if `ByKeys`. The lanes share the work, and then exchange the bits.
template <bool ByKeys>
TSR_DEVICE unsigned kept_scores(AttendParams const& p, int head, int query, int key) {
  int const lane = own_lane(), keys = p.sides[1].length;
  query += ByKeys ? 2 * lane : lane / 2, key += ByKeys ? 0 : lane % 2 * 32;
  uint64_t const first = (uint64_t(head) * p.sides[0].length + query) * keys + key;
  unsigned word = 0, kept = 0;
#pragma unroll 1
  for (int run = 0; run < 2; ++run) {
    word |= kept_run(p.dropout, first + run * (ByKeys ? keys : 16)) << 16 * run;
  }
  if constexpr (ByKeys) {
#pragma unroll
    for (int block = 0; block < 8; ++block) {  // of eight queries
      unsigned const x = __shfl_sync(kWholeWarp, word, 4 * block + lane % 4) >> lane / 4;
      kept |= (x & 1 | x >> 15 & 2 | x >> 6 & 4 | x >> 21 & 8) << 4 * block;
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {  // a row, and a half of its keys
      int const row = i / 2, half = i % 2;
      unsigned const x =
          __shfl_sync(kWholeWarp, word, 16 * row + lane / 4 * 2 + half) >> lane % 4 * 2;
      kept |= (x & 3 | x >> 4 & 0x30 | x >> 8 & 0x300 | x >> 12 & 0x3000) << 16 * half + 2 * row;
    }
  }
  return kept;
}

}  // namespace tsr::attention
