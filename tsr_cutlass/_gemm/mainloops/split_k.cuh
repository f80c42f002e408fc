// Split-K inside one kernel.
//
// Each warp stores the partial sums of its slice of K in a slot of the workspace. The warp that
// finishes last adds all slices in order, and runs the epilogue. So bits repeat, and no block waits
// for another.
#pragma once

#include "gemm.cuh"

namespace tsr {

// How much of K a slice has.
TSR_DEVICE int depth_of(SplitKParams const& split_k, int slice, int k) {
  return min(split_k.depth, k - slice * split_k.depth);
}

// A thread's values in a slot, four at a time. `Threads` share the slot, and interleave.
template <int Threads>
struct Slot {
  static constexpr int kLoadedAtOnce = 64;  // more would spill
  float4* own;

  TSR_DEVICE Slot(SplitKParams const& split_k, int64_t first_quad)
      : own(reinterpret_cast<float4*>(split_k.sums) + first_quad * Threads +
            own_thread() % Threads) {}

  // Stores the first `quads` fours of `values`, from the slot's quad `start` on.
  template <int Count, class Values>
  TSR_DEVICE void store(Values const& values, int quads = Count / 4, int start = 0) const {
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      float4 const quad = {values[i], values[i + 1], values[i + 2], values[i + 3]};
      if (i / 4 < quads) __stcg(own + (start + i / 4) * Threads, quad);
    }
  }

  // Calls take(i, value) on what that stored, and on zeros for the rest.
  template <int Count, class Take>
  TSR_DEVICE void load(Take take, int quads = Count / 4, int start = 0) const {
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      float4 const quad = i / 4 < quads ? __ldcg(own + (start + i / 4) * Threads) : float4{};
      take(i, quad.x), take(i + 1, quad.y), take(i + 2, quad.z), take(i + 3, quad.w);
      if ((i + 4) % kLoadedAtOnce == 0) __syncwarp();
    }
  }
};

// A warp calls this after storing its partial sums. The last one to arrive can read all the
// others'.
template <int Threads>
TSR_DEVICE bool arrives_last(SplitKParams const& split_k, int block) {
  static_assert(Threads / 32 <= kSliceWarps);
  int before = 0;
  __threadfence();
  __syncwarp();
  if (own_lane() == 0)
    before = atomicAdd(split_k.arrived + block * kSliceWarps + own_thread() % Threads / 32, 1);
  before = warp_uniform(before);
  __threadfence();
  return before == split_k.slices - 1;
}

}  // namespace tsr
