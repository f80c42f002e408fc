// The cast for panels that need more blocks than a cluster has. Each block casts a share of a
// panel's steps.
//
// It has three phases. `guess` samples the rows, `cast_share` uses those scales while it finds the
// true maxima, and `cast_share` runs again on the panels where a guess overflowed.
#pragma once

#include "cast_block.cuh"
#include "phases.cuh"
#include "sample.cuh"

namespace tsr::casting {

// One block samples each panel. Its first warp calls report() as soon as the scales are stored, and
// the block then records what only later stages need.
template <Mode M, class Report>
TSR_DEVICE void guess(Shared& shared, CastParams const& params, int work_id, int panels,
                      Report report) {
  Panel const panel = panel_at(params, work_id);
  Sample const sample(params, panel, 0);
  clear_flags(params.flags, work_id, panels);
  PanelInfo& info = panel.info();
  if (int const t = threadIdx.x; t < kTile) {
    panel.operand.tiny[panel.slot(t)] = info.digests[t] = 0, info.maxima[t] = 0;
    if (t == 0) info.occupied = info.not_finite = info.uneven = 0;
  }
  Rounding const rounding = sample.rounding<M>(panel);
  sample.record(panel, rounding);
  shared.found.clear();
  shared.keys[sample.row] = rounding.key;
  __syncthreads();
  if (threadIdx.x < 32) report();
  if (sample.record_level(panel)) info.uneven = 1;
  rank_keys<M>(shared, panel, 0, 0);
  __syncthreads();
  if (threadIdx.x == 0) info.commonest = shared.found.commonest;
}

// Casts one share of a panel's steps. Its first loads are under way while one thread calls
// await_guesses().
template <Mode M, class Item, class Await>
TSR_DEVICE void cast_share(Shared& shared, CastParams const& params, Item item,
                           Await await_guesses) {
  __shared__ Rounding roundings[kTile];
  auto again = [&] { return __any_sync(kWholeWarp, shared.again); };
  auto shares = [&] { return again() ? params.recast_shares : params.shares; };
  auto own_panel = [&] { return panel_at(params, item() / shares()); };
  {
    Panel const panel = own_panel();
    if (again() && __all_sync(kWholeWarp, !panel.operand.marks[panel.number])) return;
    int const t = opaque(threadIdx.x), share = item() % shares();
    Walk walk(params, panel, share, shares());
    if (t == 0) await_guesses();
    __syncthreads();
    if (t < kTile) {
      PanelInfo const& info = panel.info();
      Rounding own = {guess_of(info.rows[t]), info.keys[t]};
      if (shared.again) own = {own_root(info.maxima[t], own.root), own.key + info.digests[t]};
      roundings[t] = own, shared.found.clear();
    }
    __syncthreads();
    if (t < kTile) set_scales<M>(shared, roundings, panel, share == 0);
    __syncthreads();
    cast_steps<M>(shared, params, panel, walk);
  }
  Panel const panel = own_panel();  // recomputed, to spare registers
  PanelInfo& info = panel.info();
  Findings const& found = shared.found;
  int const t = opaque(threadIdx.x);
  if (t >= kTile) return;
  // A second cast adds to the first count. That is no larger than its own, so the sum is a bound.
  if (found.tiny[t]) atomicAdd(panel.operand.tiny + panel.slot(t), found.tiny[t]);
  if (shared.again) return;
  float const top = __uint_as_float(found.maxima[t]);
  atomicMax(reinterpret_cast<unsigned*>(info.maxima + t), found.maxima[t]);
  if (t == 0) atomicOr(&info.occupied, found.occupied);
  if (fits(top, roundings[t].root)) return;
  panel.operand.marks[panel.number] = info.uneven = 1;
  if (t % 32 == __ffs(__activemask()) - 1) static_cast<Progress*>(params.progress)->raise_flag();
  if (found.digests[t]) atomicAdd(info.digests + t, found.digests[t]);
  if (!isfinite(top)) info.not_finite = 1;
}

}  // namespace tsr::casting
