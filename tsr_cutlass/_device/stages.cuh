// For pipelines of TMA loads: the swizzle of a stage, a thread's place among the stages, and how a
// warp releases one.
#pragma once

#include "cute/arch/cluster_sm90.hpp"
#include "cutlass/arch/barrier.h"
#include "common.cuh"

namespace tsr {

constexpr int kLineBytes = 128;

// The offset in bytes of a 4-byte value, under TMA's 128-byte swizzle.
TSR_DEVICE unsigned swizzle_128b(unsigned line, unsigned value) {
  return line * kLineBytes + (value * 4 ^ line % 8 * 16);
}

// A stage, and the phase of its mbarriers, which flips each time the pipeline wraps round.
template <int Slots>
struct PipelineState {
  unsigned slot = 0, phase = 0;

  TSR_DEVICE PipelineState next() const {
    return slot + 1 == Slots ? PipelineState{0, phase ^ 1} : PipelineState{slot + 1, phase};
  }
};

// One lane arrives for its warp. Racecheck does not see that this orders the other lanes' accesses,
// so scripts/sanitize has them all arrive.
#ifdef TSR_EVERY_LANE_ARRIVES
constexpr int kArrivingLanes = 32;
#else
constexpr int kArrivingLanes = 1;
#endif

TSR_DEVICE void arrive_as_warp(cutlass::arch::ClusterBarrier& barrier) {
  __syncwarp();
  if (kArrivingLanes > 1 || cute::elect_one_sync()) barrier.arrive();
}

// Racecheck cannot follow an ordering that passes through a third thread: writer, then the lane
// that arrives on a stage's barrier, then reader. So in its build the writing warp also arrives
// here. Readers never wait on this barrier, which would hide a real race: `check` traps if the
// writes are not done. In an ordinary build the struct is empty.
struct Witness {
#ifdef TSR_EVERY_LANE_ARRIVES
  cutlass::arch::ClusterBarrier barrier;

  TSR_DEVICE void init() { barrier.init(32); }
  TSR_DEVICE void written() { barrier.arrive(); }
  TSR_DEVICE void check(unsigned phase) const {
    if (!barrier.test_wait(phase)) __trap();
  }
#else
  TSR_DEVICE void init() {}
  TSR_DEVICE void written() {}
  TSR_DEVICE void check(unsigned) const {}
#endif
};

}  // namespace tsr
