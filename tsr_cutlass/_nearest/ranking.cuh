// Keys, which order points by distance and then by index, and a warp's list of the k least.
#pragma once

#include "common.cuh"

namespace tsr::nearest {

using Key = unsigned long long;
constexpr Key kNoKey = ~0ull;

// NaN comes last.
TSR_DEVICE Key key_of(float x, int index) {
  unsigned const bits = __float_as_uint(x + 0.f);  // which has no negative zero
  return Key(x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31) << 32 | unsigned(index);
}

TSR_DEVICE float value_of(Key key) {
  unsigned const bits = key >> 32;
  return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

// Each metric's sum over the channels, and the key's value that it gives. The least is the nearest.
TSR_DEVICE void add_term(bool is_dot, double& sum, double q, double x) {
  sum = is_dot ? fma(q, x, sum) : fma(q - x, q - x, sum);
}

TSR_DEVICE float distance_of(int metric, double sum) {
  if (metric == kCosine) return 1 - sum < kDotRounding ? 0 : 1 - sum;  // so a copy is at zero
  return metric == kEuclidean ? sqrt(sum) : -sum;
}

TSR_DEVICE void write_neighbour(SearchParams const& p, int64_t place, Key key) {
  float const x = value_of(key);
  p.distances[place] = p.metric == kInnerProduct ? 0.f - x : x;
  p.indices[place * p.index_words] = unsigned(key);
  if (p.index_words == 2) p.indices[2 * place + 1] = 0;
}

// A whole warp uses one list, which may be in shared or global memory.
struct Ranking {
  Key* keys;
  int k;
  Key limit;  // only keys below this can enter

  TSR_DEVICE void clear() {
    __syncwarp();
    for (int i = threadIdx.x % 32; i < k; i += 32) keys[i] = kNoKey;
    __syncwarp();
  }

  // Each lane offers a key that the list does not have, or kNoKey.
  TSR_DEVICE void offer(Key key) {
    unsigned const entering = __ballot_sync(kWholeWarp, key < limit);
    if (!entering) return;
    int const lane = threadIdx.x % 32;
    if (k == 1) {
      unsigned const high = __reduce_min_sync(kWholeWarp, unsigned(key >> 32));
      limit =
          Key(high) << 32 | __reduce_min_sync(kWholeWarp, key >> 32 == high ? unsigned(key) : ~0u);
      if (lane == 0) *keys = limit;
      return __syncwarp();
    }
    auto entering_below = [&](Key x) {
      int count = 0;
      for (unsigned left = entering; left; left &= left - 1) {
        count += __shfl_sync(kWholeWarp, key, __ffs(left) - 1) < x;
      }
      return count;
    };
    int place = 0;
    for (int step = 1 << 31 - __clz(k); step; step /= 2) {
      if (place + step <= k && keys[place + step - 1] < key) place += step;
    }
    place += entering_below(key);
    for (int i = (k - 1) / 32 * 32 + lane; i >= 0; i -= 32) {
      Key const old = i < k ? keys[i] : kNoKey;
      int const shift = entering_below(old);
      __syncwarp();
      if (shift && i + shift < k) keys[i + shift] = old;
      if (!__any_sync(kWholeWarp, shift)) break;
    }
    __syncwarp();
    if (key < limit && place < k) keys[place] = key;
    __syncwarp();
    limit = min(limit, keys[k - 1]);
  }

  TSR_DEVICE void write(SearchParams const& p, int query) const {
    for (int i = threadIdx.x % 32; i < k; i += 32)
      write_neighbour(p, int64_t(query) * k + i, keys[i]);
  }
};

}  // namespace tsr::nearest
