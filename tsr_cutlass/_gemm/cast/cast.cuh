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

TSR_DEVICE int panels_to_cast(CastJob const& call) {
  return afresh(panels_to_cast(call.a)) + panels_to_cast(call.b);
}

// A cluster takes each panel. The first blocks are the pilots, so that the cast hides their
// latency. The last are for a streamed operand.
template <Mode M>
TSR_DEVICE void cast_by_clusters(CastJob const& call) {
  __shared__ Shared shared;
  admit_next_kernel();
  int const block = int(blockIdx.x) - call.pilots.blocks;
  // Where the planned clusters do not fit, the launch has smaller ones and some blocks to spare.
  bool const casts = unsigned(block) >> Team::log_size() < panels_to_cast(call);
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

// The second and third phases, for one of `call.blocks` blocks. A borrowed counter hands out the
// items, which are the pilots and then the shares of each panel. It also counts finished guesses.
template <Mode M>
TSR_DEVICE void take_items(Shared& shared, CastJob const& call) {
  __shared__ int place, next, after, done;
  auto items = [&] { return call.pilots.blocks + panels_to_cast(call) * call.shares; };
  // The shuffle tells the compiler that lanes agree, so what follows can use uniform registers.
  auto item = [&] { return __shfl_sync(kWholeWarp, const_cast<int volatile&>(next), 0); };
  auto share = [&] { return item() - call.pilots.blocks; };
  auto await_guesses = [&] {
    if (!done) borrowed[place].await(panels_to_cast(call));
  };
  if (threadIdx.x < 32) {
    int const own = find_borrowed(call.progress);
    if (threadIdx.x == 0) place = own, done = 0, next = borrowed[own].take();
  }
  while (__syncthreads(), item() < items()) {
    // While many items are left, the next ticket's latency can hide behind this item.
    if (threadIdx.x == kThreads - 1)
      after = done && next + 2 * call.blocks < items() ? borrowed[place].take() : -1;
    if (share() >= 0) cast_share<M>(shared, call, share, await_guesses);
    if (M == Mode::kStochastic && share() < 0) {
      fly_pilot(call, item(), &shared.stats[0][0].squares);
      if (threadIdx.x == 0) await_guesses();
    }
    __syncthreads();
    if (threadIdx.x == 0) next = after < 0 ? borrowed[place].take() : after, ++done;
  }
  if (threadIdx.x == 32 && next == items() + call.blocks - 1)  // the last ticket
    borrowed[place].await(panels_to_cast(call)), give_back(place);
  if (!done) return;

  // The guesses have zeroed the workspace's own counter.
  auto& progress = *static_cast<Progress*>(call.progress);
  __shared__ bool is_last, overflowed;
  if (threadIdx.x == 0) {
    is_last = Progress::done(progress.report(done)) == items();
    overflowed = progress.await(items());
  }
  __syncthreads();
  if (M == Mode::kStochastic && call.pilots.blocks && is_last) judge_pilots(call);
  while (overflowed) {
    if (afresh(threadIdx.x) == 0) next = progress.take();
    __syncthreads();
    if (item() >= panels_to_cast(call) * call.recast_shares) return;
    recast_share<M>(shared, call, item());
    __syncthreads();
  }
}

// The first block borrows a counter. The next ones each guess one panel's scales, or survey one of
// a streamed operand. Blocks start in order, so the guesses are all under way before any of the
// last blocks, which wait for them.
template <Mode M>
TSR_DEVICE void cast_in_phases(CastJob const& call) {
  __shared__ Shared shared;
  begin_kernel();
  auto streamed = [&] { return int(blockIdx.x) - 1 - panels_to_cast(call); };
  if (blockIdx.x == 0 && threadIdx.x == 0) borrow(call.progress);
  if (blockIdx.x > 0 && streamed() < 0) {
    guess<M>(shared, call, blockIdx.x - 1, panels_to_cast(call), [&] {
      int const own = find_borrowed(call.progress);
      if (threadIdx.x == 0) borrowed[own].report(1);
    });
  }
  if (streamed() >= call.streamed.panels) take_items<M>(shared, call);
  if (M == Mode::kStochastic && streamed() >= 0) survey_streamed<M>(shared, call, streamed());
}

}  // namespace tsr::casting
