// The cast in three phases, for panels that more blocks must share than a cluster has.
//
// `guess` samples the rows. `cast_share` uses its scales while it finds the true maxima, and
// `recast_share` redoes the panels where a guess overflowed.
#pragma once

#include "cast_block.cuh"
#include "phases.cuh"
#include "survey.cuh"

namespace tsr::casting {

// One block per panel. Its first warp calls report() once the cast can start. The rest is what only
// later stages ask of the samples.
template <Mode M, class Report>
TSR_DEVICE void guess(Shared& shared, CastJob const& call, int turn, int panels, Report report) {
  Panel const panel = panel_in_turn(call, turn);
  Sample const sample(call, panel, 0);
  clear_flags(call.flags, turn, panels);
  Survey& survey = panel.survey();
  if (int const t = threadIdx.x; t < kTile) {
    panel.operand.tiny[panel.slot(t)] = survey.digests[t] = 0, survey.maxima[t] = 0;
    if (t == 0) survey.occupied = survey.not_finite = survey.uneven = 0;
  }
  Rounding const rounding = sample.rounding<M>(panel);
  sample.record(panel, rounding);
  shared.found.clear();
  shared.keys[sample.row] = rounding.key;
  __syncthreads();
  if (threadIdx.x < 32) report();
  if (sample.record_level(panel)) survey.uneven = 1;
  rank_keys<M>(shared, panel, 0, 0);
  __syncthreads();
  if (threadIdx.x == 0) survey.commonest = shared.found.commonest;
}

// Casts one share of a panel's steps. The first kTile threads call rounding_of(row).
template <Mode M, bool Again, class Read>
TSR_DEVICE void cast_as_surveyed(Shared& shared, CastJob const& call, Panel const& panel, int share,
                                 Read&& rounding_of) {
  __shared__ Rounding roundings[kTile];
  int const t = afresh(threadIdx.x);
  Walk walk(call, panel, share, Again ? call.recast_shares : call.shares);
  if (t < kTile) {
    shared.found.clear();
    roundings[t] = rounding_of(t);
  }
  __syncthreads();
  if (t < kTile) set_scales<M>(shared, roundings, panel, share == 0);
  __syncthreads();
  cast_steps<M, Again>(shared, call, panel, walk);
  // A second cast adds to the first count. That is no larger than its own, so the sum is a bound.
  if (t < kTile && shared.found.tiny[t])
    atomicAdd(panel.operand.tiny + panel.slot(t), shared.found.tiny[t]);
}

// Its first loads are under way while one thread calls await_guesses().
template <Mode M, class Item, class Await>
TSR_DEVICE void cast_share(Shared& shared, CastJob const& call, Item item, Await await_guesses) {
  auto own_panel = [&] { return panel_in_turn(call, item() / call.shares); };
  Panel const first = own_panel();
  cast_as_surveyed<M, false>(shared, call, first, item() % call.shares, [&](int row) {
    if (row == 0) await_guesses();
    __syncwarp(), synchronize<kTile>();
    return Rounding{guess_of(first.survey().rows[row]), first.survey().keys[row]};
  });
  Panel const panel = own_panel();  // anew, to spare registers
  Survey& survey = panel.survey();
  int const t = afresh(threadIdx.x);
  if (t >= kTile) return;
  Findings const& found = shared.found;
  float const top = __uint_as_float(found.maxima[t]);
  atomicMax(reinterpret_cast<unsigned*>(survey.maxima + t), found.maxima[t]);
  if (t == 0) atomicOr(&survey.occupied, found.occupied);
  if (fits(top, guess_of(survey.rows[t]))) return;
  panel.operand.marks[panel.number] = survey.uneven = 1;
  if (t % 32 == __ffs(__activemask()) - 1) static_cast<Progress*>(call.progress)->raise_flag();
  if (found.digests[t]) atomicAdd(survey.digests + t, found.digests[t]);
  if (!isfinite(top)) survey.not_finite = 1;
}

template <Mode M>
TSR_DEVICE void recast_share(Shared& shared, CastJob const& call, int item) {
  Panel const panel = panel_in_turn(call, item / call.recast_shares);
  if (!panel.operand.marks[panel.number]) return;
  cast_as_surveyed<M, true>(shared, call, panel, item % call.recast_shares, [&](int row) {
    Survey const& survey = panel.survey();
    return Rounding{own_root(survey.maxima[row], guess_of(survey.rows[row])),
                    survey.keys[row] + survey.digests[row]};
  });
}

}  // namespace tsr::casting
