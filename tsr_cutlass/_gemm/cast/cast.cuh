// The cast: converts each operand to scaled FP16 and collects the error bound's statistics, in one
// read.
//
// A row's scale depends on its maximum, which is known only after the read. So the cast guesses the
// scale from a sample, and casts a panel again if a guess overflowed. It has two kernels, which
// give the same bits: cast_by_clusters and cast_in_phases.
#pragma once

#include "cast_shares.cuh"
#include "cast_streamed.cuh"
#include "cast_whole.cuh"
#include "phases.cuh"
#include "pilot.cuh"

namespace tsr::casting {

TSR_DEVICE int panels_to_cast(CastJob const& call) {
  return panels_to_cast(call.a) + panels_to_cast(call.b);
}

// One cluster casts each panel. The grid starts with the pilots, so that the cast hides their
// latency, and ends with blocks that sample an operand whose conversion is fused.
template <Mode M>
TSR_DEVICE void cast_by_clusters(CastJob const& call) {
  __shared__ Shared shared;
  admit_next_kernel();
  int const block = int(blockIdx.x) - call.pilots.blocks;
  // Where the planned clusters do not fit, the launch has smaller ones and some blocks to spare.
  bool const casts = unsigned(block) >> Cluster::log_size() < panels_to_cast(call);
  if (casts) return cast_whole<M>(shared, call, block);
  await_previous_kernel();
  clear_flags(call.flags);
  if constexpr (M == Mode::kStochastic) {
    if (block < 0) fly_pilot(call, blockIdx.x, &shared.stats[0][0].squares);
    if (block >= call.blocks) survey_streamed<M>(shared, call, block - call.blocks);
  }
}

TSR_DEVICE void count_pilots(CastJob const& call) {
  begin_kernel();
  judge_pilots(call);
}

// Casts with the guessed scales, and then again where they overflowed. Each of `params.blocks`
// blocks takes items from a borrowed counter (see phases.cuh): first the pilots, then each panel's
// shares. The same counter says when the guesses are done.
template <Mode M>
TSR_DEVICE void take_items(Shared& shared, CastJob const& call) {
  __shared__ int place, next, after, done;
  __shared__ bool is_last;
  auto& progress = *static_cast<Progress*>(call.progress);  // which the guesses zero
  auto shares = [&] { return shared.again ? call.recast_shares : call.shares; };
  auto items = [&] { return call.pilots.blocks + panels_to_cast(call) * shares(); };
  auto item = [&] { return warp_uniform(const_cast<int volatile&>(next)); };
  auto share = [&] { return item() - call.pilots.blocks; };
  auto take = [&] {
    return shared.again ? call.pilots.blocks + progress.take() : borrowed[place].take();
  };
  auto await_guesses = [&] {
    if (!done) borrowed[place].await(panels_to_cast(call));
  };
  // By one thread, once the second phase has no item left for it.
  auto end_phase = [&] {
    if (next == items() + call.blocks - 1) await_guesses(), give_back(place);  // the last ticket
    if (!done) return;
    is_last = Progress::done(progress.report(done)) == items();
    if (progress.await(items())) shared.again = true, next = take();
  };
  if (threadIdx.x < 32) {
    int const own = find_borrowed(call.progress);
    if (threadIdx.x == 0) place = own, done = is_last = shared.again = 0, next = take();
  }
  for (;;) {
    if (afresh(threadIdx.x) == 0 && !shared.again && next >= items()) end_phase();
    __syncthreads();
    if (__all_sync(kWholeWarp, next >= items())) break;
    // While many items are left, the next ticket's latency can hide behind this item.
    if (threadIdx.x == kThreads - 1) after = done && next + 2 * call.blocks < items() ? take() : -1;
    if (M != Mode::kStochastic || share() >= 0) {
      cast_share<M>(shared, call, share, await_guesses);
    } else {
      fly_pilot(call, item(), &shared.stats[0][0].squares);
      if (threadIdx.x == 0) await_guesses();
    }
    __syncthreads();
    if (threadIdx.x == 0) next = after < 0 ? take() : after, ++done;
  }
  if (M == Mode::kStochastic && call.pilots.blocks && __all_sync(kWholeWarp, is_last))
    judge_pilots(call);
}

// Block 0 borrows the counter. Each of the next blocks samples one panel, and the last blocks cast.
// Blocks start in order, so every guess is running before any block waits for it.
template <Mode M>
TSR_DEVICE void cast_in_phases(CastJob const& call) {
  __shared__ Shared shared;
  begin_kernel();
  int const panels = panels_to_cast(call), streamed = int(blockIdx.x) - 1 - panels;
  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) borrow(call.progress);
  } else if (streamed < 0) {
    guess<M>(shared, call, blockIdx.x - 1, panels, [&] {
      int const own = find_borrowed(call.progress);
      if (threadIdx.x == 0) borrowed[own].report(1);
    });
  } else if (M == Mode::kStochastic && streamed < call.streamed.panels) {
    survey_streamed<M>(shared, call, streamed);
  } else {
    take_items<M>(shared, call);
  }
}

}  // namespace tsr::casting
