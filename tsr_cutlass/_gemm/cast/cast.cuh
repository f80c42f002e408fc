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
  // Where the planned clusters do not fit, the launch has smaller ones and some blocks to spare.
  bool const casts =
      unsigned(block) >> Team::log_size() < panels_to_cast(call.a) + panels_to_cast(call.b);
  if (__builtin_expect(casts, true)) cast_whole<M>(shared, call, block);
  // As a second test, so that this code lies behind the other. The start of a kernel is fetched
  // first, and waiting for instructions can cost 10 us.
  if (afresh(casts)) return;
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

// One item of the second phase: a pilot, the survey of a streamed panel, or a share of a panel's
// cast. One thread calls await_guesses() before the block needs them.
template <Mode M, class Await>
TSR_DEVICE void take_item(Shared& shared, CastJob const& call, int item, Await await_guesses) {
  int const share = item - call.pilots.blocks - call.streamed.panels;
  if (share >= 0) cast_share<M>(shared, call, share, await_guesses);
  if (M != Mode::kStochastic || afresh(share) >= 0) return;
  if (item < call.pilots.blocks) {
    fly_pilot(call, item, &shared.stats[0][0].squares);
  } else {
    survey_streamed<M>(shared, call, item - call.pilots.blocks);
  }
  if (threadIdx.x == 0) await_guesses();
}

// The first block borrows a counter, and the next ones each guess one panel's scales. Blocks start
// in order, so those are all under way before any of the others, which wait for them.
template <Mode M>
TSR_DEVICE void cast_in_phases(CastJob const& call) {
  __shared__ Shared shared;
  __shared__ int place, next, done;
  begin_kernel();
  int const panels = panels_to_cast(call.a) + panels_to_cast(call.b);
  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) borrow(call.progress);
    return;
  }
  if (blockIdx.x <= panels) {
    return guess<M>(shared, call, blockIdx.x - 1, panels, [&] {
      int const own = find_borrowed(call.progress);
      if (threadIdx.x == 0) borrowed[own].report(1);
    });
  }

  // The borrowed counter hands out the items, and counts the guesses that are done.
  auto items = [&] { return call.pilots.blocks + call.streamed.panels + panels * call.shares; };
  if (threadIdx.x < 32) {
    int const own = find_borrowed(call.progress);
    if (threadIdx.x == 0) place = own, done = 0, next = borrowed[own].take();
  }
  for (__syncthreads(); next < items(); __syncthreads()) {
    // While many items are left, the next ticket's latency can hide behind this item.
    bool const draws_early = threadIdx.x == 0 && done && next + 2 * call.blocks < items();
    int const after = draws_early ? borrowed[place].take() : -1;
    take_item<M>(shared, call, next, [&] {
      if (!done) borrowed[place].await(panels);
    });
    __syncthreads();
    if (threadIdx.x == 0) next = after < 0 ? borrowed[place].take() : after, ++done;
  }
  if (threadIdx.x == 32 && next == items() + call.blocks - 1)  // the last ticket
    borrowed[place].await(panels), give_back(place);
  if (!done) return;

  // The guesses have zeroed the workspace's own counter.
  auto& progress = *static_cast<Progress*>(call.progress);
  bool const is_last = threadIdx.x == 0 && Progress::done(progress.report(done)) == items();
  bool const overflowed = __syncthreads_or(threadIdx.x == 0 && progress.await(items()));
  if (M == Mode::kStochastic && call.pilots.blocks && __syncthreads_or(is_last)) judge_pilots(call);
  while (overflowed) {
    if (threadIdx.x == 0) next = progress.take();
    __syncthreads();
    if (next >= panels * call.recast_shares) return;
    recast_share<M>(shared, call, next);
    __syncthreads();
  }
}

}  // namespace tsr::casting
