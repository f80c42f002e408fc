// The one launch between the first pass and the engines. It scores the tiles. Only if some tile is
// flagged, it then runs the underflow check, writes the engines' lists, and makes the split
// engine's parts.
#pragma once

#include "guard.cuh"
#include "parts.cuh"
#include "phases.cuh"
#include "score.cuh"

namespace tsr::scoring {

static_assert(kScoreThreads == guarding::kThreads && kScoreThreads == kPartsThreads);

// Returns whether some tile is flagged, once every tile has its score. The first blocks start on
// the SMs that the first pass leaves idle, by when the cast is complete.
template <class Judge>
TSR_DEVICE bool score_all(ScoreJob const& job) {
  __shared__ int next;
  auto& progress = *static_cast<Progress*>(job.progress);
  int const items = blocks_of(job.tiles * kScoreLanes, kScoreThreads);
  for (bool scored = false;; scored = true) {
    if (threadIdx.x == 0) next = progress.report(scored, true) & Progress::kCount;
    __syncthreads();
    int const item = warp_uniform(next);
    if (item >= items) break;
    score<Judge>(job, item, !scored, [&] { progress.raise_flag(), *job.flagged = 1; });
    __syncthreads();
  }
  await_previous_kernel();
  return job.recovers && __syncthreads_or(threadIdx.x == 0 && progress.await(items));
}

template <class Judge>
TSR_DEVICE void run(ScoreJob const& job) {
  admit_next_kernel();
  if (job.progress) {
    if (!score_all<Judge>(job)) return;
  } else {
    await_previous_kernel();
    if (!*job.flagged) return;
  }
  guarding::Guard::run(job);
  __shared__ int item;  // which then takes no register
  if (threadIdx.x == 0) item = blockIdx.x;
  auto own = [] { return warp_uniform(const_cast<int volatile&>(item)); };
  while (__syncthreads(), own() < job.parts.sides[0].items + job.parts.sides[1].items) {
    splitting::split_item<splitting::Alone>(job.parts, own);
    __syncthreads();
    if (threadIdx.x == 0) item += gridDim.x;
  }
}

}  // namespace tsr::scoring
