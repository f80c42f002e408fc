// To FP16, with row scales and the statistics of the error bound, in one read of each operand.
//
// A row's scale needs its maximum, which is known only after the read. So the scale is guessed from
// a sample, and a panel is cast again if a guess overflowed. The two kernels give the same bits.
#pragma once

#include "cast_shares.cuh"
#include "cast_streamed.cuh"
#include "cast_whole.cuh"
#include "phases.cuh"
#include "pilot.cuh"

namespace tsr::casting {

// A cluster takes each panel. The first blocks are the pilots, so that the cast hides their
// latency. The last are for a streamed operand.
template <Mode M>
TSR_DEVICE void cast_by_clusters(CastJob const& call) {
  __shared__ Shared shared;
  admit_next_kernel();
  int const block = int(blockIdx.x) - call.pilots.blocks;
  if (M != Mode::kStochastic || (block >= 0 && block < call.blocks))
    return cast_whole<M>(shared, call, block);
  await_previous_kernel();
  clear_flags(call.flags, gridDim.x);
  if (block < 0) {
    fly_pilot(call, blockIdx.x, &shared.stats[0][0].squares);
  } else {
    survey_streamed<M>(shared, call, block - call.blocks);
  }
}

TSR_DEVICE void count_pilots(CastJob const& call) {
  begin_kernel();
  judge_pilots(call);
}

// One item of the second phase: a pilot, the rest of a panel's survey, or a share of its cast.
template <Mode M>
TSR_DEVICE void take_item(Shared& shared, CastJob const& call, int item, int panels) {
  if constexpr (M == Mode::kStochastic) {
    if (item < call.pilots.blocks) return fly_pilot(call, item, &shared.stats[0][0].squares);
    if ((item -= call.pilots.blocks) < call.streamed.panels)
      return survey_streamed<M>(shared, call, item);
    item -= call.streamed.panels;
  }
  if (item < panels) return complete_survey<M>(shared, call, item);
  cast_share<M>(shared, call, item - panels);
}

// The first blocks each guess one panel's scales, and end. Blocks start in order, so those are all
// under way before any of the others, which wait for them.
template <Mode M>
TSR_DEVICE void cast_in_phases(CastJob const& call) {
  __shared__ Shared shared;
  __shared__ int place, next, done;
  begin_kernel();
  int const panels = panels_to_cast(call.a) + panels_to_cast(call.b);
  int const items = call.pilots.blocks + call.streamed.panels + panels * (1 + call.shares);
  bool const guesses = blockIdx.x < panels;
  if (guesses && blockIdx.x) guess<M>(call, panels);
  if (threadIdx.x < 32) {
    int const own = borrow(call.flags.words);
    if (threadIdx.x == 0) place = own, done = 0;
  }
  if (blockIdx.x == 0) guess<M>(call, panels);  // only now, since the others need its place
  __syncthreads();
  auto phase = [&](int number) -> Progress& { return borrowed[place].phases[number]; };
  if (guesses) {
    if (threadIdx.x == 0) phase(0).report(1);
    return;
  }

  if (threadIdx.x == 0) next = phase(1).take(), phase(0).await(panels);
  for (__syncthreads(); next < items; __syncthreads()) {
    int const after = threadIdx.x == 0 ? phase(1).take() : 0;  // its latency hides behind the item
    take_item<M>(shared, call, next, panels);
    __syncthreads();
    if (threadIdx.x == 0) next = after, ++done;
  }
  if (threadIdx.x == 0) phase(1).await(items, phase(1).report(done));
  __syncthreads();
  if (threadIdx.x == kThreads - 1) give_back(place, call.blocks);
  if (M == Mode::kStochastic && call.pilots.blocks && blockIdx.x == panels) judge_pilots(call);
  recast<M>(shared, call, blockIdx.x - panels, call.blocks);
}

}  // namespace tsr::casting
