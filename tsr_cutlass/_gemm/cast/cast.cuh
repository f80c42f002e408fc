// The cast: converts each operand to scaled FP16 and collects the error bound's statistics, in one
// read.
//
// A row's scale depends on its maximum, which is known only after the read. So the cast guesses the
// scale from a sample, and casts a panel again if a guess overflowed. It has two kernels, which
// give the same bits: cast_by_clusters and cast_in_phases.
#pragma once

#include "cast_shares.cuh"
#include "cast_whole.cuh"
#include "phases.cuh"
#include "pilot.cuh"
#include "summary.cuh"

namespace tsr::casting {

TSR_DEVICE int panels_to_cast(CastParams const& params) {
  return panels_to_cast(params.a) + panels_to_cast(params.b);
}

// With fused conversion, one block only samples each panel of the long operand. The first pass
// fills in the maxima, the tiny values and the summary.
template <Mode M>
TSR_DEVICE void sample_fused(Shared& shared, CastParams const& params, int number) {
  __shared__ float roots[kTile];
  if (number >= params.fused.panels) return;
  Panel const panel(params, params.fused.is_b ? params.b : params.a, number);
  Sample const sample(params, panel, 0);
  Rounding const rounding = sample.rounding<M, false>(panel);
  shared.found.clear();
  shared.keys[sample.row] = rounding.key, roots[sample.row] = rounding.root;
  sample.record(panel, rounding);
  sample.record_level(panel);
  __syncthreads();
  rank_keys<M>(shared, panel, 0, 0);
  __syncthreads();
  int const t = opaque(threadIdx.x);
  if (t >= kTile) return;
  float const unit = unit_of([&](int row) { return roots[row]; });
  PanelInfo& info = panel.info();
  panel.operand.tiny[panel.slot(t)] = 0, info.maxima[t] = 0;
  if (t != 0) return;
  info.commonest = shared.found.commonest, info.occupied = ~0u, info.not_finite = 0;
  panel.operand.units[number] = unit;
  static_cast<Summary*>(params.fused.summaries)[number] = empty_summary(~0u);
}

// One cluster casts each panel. The grid starts with the pilots, so that the cast hides their
// latency, and ends with blocks that sample an operand whose conversion is fused.
template <Mode M>
TSR_DEVICE void cast_by_clusters(CastParams const& params) {
  __shared__ Shared shared;
  pdl_launch_dependents();
  int const block = int(blockIdx.x) - params.pilots.blocks;
  // Where the planned clusters do not fit, the launch has smaller ones and some blocks to spare.
  bool const casts = unsigned(block) >> Cluster::log_size() < panels_to_cast(params);
  if (casts) return cast_whole<M>(shared, params, block);
  pdl_wait();
  clear_flags(params.flags);
  if constexpr (M == Mode::kStochastic) {
    if (block < 0) run_pilot(params, blockIdx.x, &shared.stats[0][0].squares);
    if (block >= params.blocks) sample_fused<M>(shared, params, block - params.blocks);
  }
}

TSR_DEVICE void count_pilots(CastParams const& params) {
  begin_kernel();
  judge_pilots(params);
}

// Casts with the guessed scales, and then again where they overflowed. Each of `params.blocks`
// blocks takes items from a borrowed counter (see phases.cuh): first the pilots, then each panel's
// shares. The same counter says when the guesses are done.
template <Mode M>
TSR_DEVICE void take_items(Shared& shared, CastParams const& params) {
  __shared__ int volatile place, next, after, done;  // so that no load takes in its neighbours
  __shared__ bool is_last;
  auto& progress = *static_cast<Progress*>(params.progress);  // which the guesses zero
  auto shares = [&] { return shared.again ? params.recast_shares : params.shares; };
  auto items = [&] { return params.pilots.blocks + panels_to_cast(params) * shares(); };
  auto item = [&] { return warp_uniform(int(next)); };
  auto share = [&] { return item() - params.pilots.blocks; };
  auto take = [&] {
    return shared.again ? params.pilots.blocks + progress.take() : borrowed[place].take();
  };
  auto await_guesses = [&] {
    if (!done) borrowed[place].await(panels_to_cast(params));
  };
  // By one thread, with each ticket. It ends the second phase once that has no item left for it.
  auto end_phase = [&] {
    if (shared.again || next < items()) return;
    if (next == items() + params.blocks - 1) await_guesses(), give_back(place);  // the last ticket
    if (!done) return;
    is_last = Progress::done(progress.report(done)) == items();
    if (progress.await(items())) shared.again = true, next = take();
  };
  if (threadIdx.x < 32) {
    int const own = find_borrowed(params.progress);
    if (threadIdx.x == 0) {
      place = own, done = 0, is_last = shared.again = false;
      next = take(), end_phase();
    }
  }
  for (;;) {
    __syncthreads();
    if (__all_sync(kWholeWarp, next >= items())) break;
    // While many items are left, the next ticket's latency can hide behind this item.
    if (threadIdx.x == kThreads - 1)
      after = done && next + 2 * params.blocks < items() ? take() : -1;
    if (M != Mode::kStochastic || share() >= 0) {
      cast_share<M>(shared, params, share, await_guesses);
    } else {
      run_pilot(params, item(), &shared.stats[0][0].squares);
      if (threadIdx.x == 0) await_guesses();
    }
    __syncthreads();
    if (threadIdx.x == 0) next = after < 0 ? take() : after, done = done + 1, end_phase();
  }
  if (M == Mode::kStochastic && params.pilots.blocks && __all_sync(kWholeWarp, is_last))
    judge_pilots(params);
}

// Block 0 borrows the counter. Each of the next blocks samples one panel, and the last blocks cast.
// Blocks start in order, so every guess is running before any block waits for it.
template <Mode M>
TSR_DEVICE void cast_in_phases(CastParams const& params) {
  __shared__ Shared shared;
  begin_kernel();
  int const panels = panels_to_cast(params), fused = int(blockIdx.x) - 1 - panels;
  if (blockIdx.x == 0) {
    if (threadIdx.x == 0) borrow(params.progress);
  } else if (fused < 0) {
    guess<M>(shared, params, blockIdx.x - 1, panels, [&] {
      int const own = find_borrowed(params.progress);
      if (threadIdx.x == 0) borrowed[own].report(1);
    });
  } else if (M == Mode::kStochastic && fused < params.fused.panels) {
    sample_fused<M>(shared, params, fused);
  } else {
    take_items<M>(shared, params);
  }
}

}  // namespace tsr::casting
