// The one launch between the first pass and the engines. It scores the tiles. Only if some tile is
// flagged, it then runs the underflow check, writes the engines' lists, and makes the split
// engine's parts.
#pragma once

#include "underflow_check.cuh"
#include "parts.cuh"
#include "phases.cuh"
#include "score.cuh"

namespace tsr::scoring {

static_assert(kScoreThreads == underflow_check::kThreads && kScoreThreads == kPartsThreads);

// Returns whether some tile is flagged, once every tile has its score. The first blocks start on
// the SMs that the first pass leaves idle, by when the cast is complete.
template <class Judge>
TSR_DEVICE bool score_all(ScoreParams const& params) {
  __shared__ int next;
  auto& progress = *static_cast<Progress*>(params.progress);
  int const items = blocks_of(params.tiles * kScoreLanes, kScoreThreads);
  for (bool scored = false;; scored = true) {
    if (threadIdx.x == 0) next = progress.report(scored, true) & Progress::kCount;
    __syncthreads();
    int const item = warp_uniform(next);
    if (item >= items) break;
    score<Judge>(params, item, !scored, [&] { progress.raise_flag(), *params.flagged = 1; });
    __syncthreads();
  }
  pdl_wait();
  return params.recovers && __syncthreads_or(threadIdx.x == 0 && progress.await(items));
}

template <class Judge>
TSR_DEVICE void run(ScoreParams const& params) {
  pdl_launch_dependents();
  if (params.progress) {
    if (!score_all<Judge>(params)) return;
  } else {
    pdl_wait();
    if (!*params.flagged) return;
  }
  underflow_check::Kernel::run(params);
  __shared__ int item;  // which then takes no register
  if (threadIdx.x == 0) item = blockIdx.x;
  auto own = [] { return warp_uniform(const_cast<int volatile&>(item)); };
  while (__syncthreads(), own() < params.parts.sides[0].items + params.parts.sides[1].items) {
    splitting::split_item<splitting::Alone>(params.parts, own);
    __syncthreads();
    if (threadIdx.x == 0) item += gridDim.x;
  }
}

}  // namespace tsr::scoring
