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

// For data that one warp writes and others read, where the order runs through a lone lane's arrival
// on some other barrier. It shows racecheck that order, and adds none: `check` traps if it is
// early. In an ordinary build it is empty.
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
