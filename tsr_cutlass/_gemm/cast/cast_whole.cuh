// The cast by clusters. One cluster takes a whole panel, so it learns the rows' true maxima without
// global memory, and casts the panel again if a guess overflowed.
//
// Each block casts some steps of every row. It also owns some rows: it samples them, sends their
// scales to the other blocks, and merges what all blocks found in them.
#pragma once

#include "cast_block.cuh"
#include "cluster.cuh"
#include "sample.cuh"

namespace tsr::casting {

// What one block found in a row. It goes to the row's owner.
struct alignas(16) RowMessage {
  unsigned top, tiny, digest, unused;
};

// What one block found in the panel. It goes to every block.
struct alignas(8) PanelMessage {
  unsigned occupied;
  unsigned commonest : 16, misfit : 1, not_finite : 1, uneven : 1;
};

// The messages of one attempt, apart from the RowMessages.
struct Round {
  Rounding roundings[kTile];
  PanelMessage panel[kLargestCluster];
  Mbarrier before, after;
};

struct Inbox {
  // [rank][owned row]. A second attempt can reuse it, since that starts only once every owner has
  // read its rows.
  RowMessage rows[kTile];
  Round rounds[2];
};

TSR_DEVICE int owned_rows() { return kTile >> Cluster::log_size(); }

TSR_DEVICE void send_findings(Inbox& inbox, Round& round, Findings const& found) {
  unsigned const t = opaque(threadIdx.x), row = t % kTile, owned = owned_rows();
  float const top = __uint_as_float(found.maxima[row]);
  if (t < kTile) {
    Cluster::send(row * Cluster::size() / kTile,
                  inbox.rows[Cluster::rank() * owned + (row & (owned - 1))],
                  {found.maxima[row], found.tiny[row], found.digests[row], 0}, round.after);
  }
  // Inf and NaN fit no scale.
  bool const misfit = __syncthreads_or(!fits(top, round.roundings[row].root));
  bool const not_finite = misfit && __syncthreads_or(!isfinite(top));
  if (t < Cluster::size())
    Cluster::send(t, round.panel[Cluster::rank()],
                  {found.occupied, found.commonest, misfit, not_finite, found.uneven != 0},
                  round.after);
}

TSR_DEVICE PanelMessage merge_panel_messages(Round const& round) {
  PanelMessage const own = round.panel[threadIdx.x & (Cluster::size() - 1)];
  return {__reduce_or_sync(kWholeWarp, own.occupied), __reduce_max_sync(kWholeWarp, own.commonest),
          bool(__any_sync(kWholeWarp, own.misfit)), bool(__any_sync(kWholeWarp, own.not_finite)),
          bool(__any_sync(kWholeWarp, own.uneven))};
}

TSR_DEVICE RowMessage merge_row_messages(Inbox const& inbox, int owned) {
  RowMessage all = {};
#pragma unroll 2
  for (int i = owned; i < kTile; i += owned_rows()) {
    RowMessage const one = inbox.rows[i];
    all = {max(all.top, one.top), all.tiny + one.tiny, all.digest + one.digest};
  }
  return all;
}

TSR_DEVICE void init_mbarriers(Inbox& inbox) {
  if (threadIdx.x == kThreads - 1 && Cluster::size() > 1) {
    for (Round& round : inbox.rounds) {
      Cluster::expect(round.before, sizeof round.roundings);
      Cluster::expect(round.after, sizeof inbox.rows + Cluster::size() * sizeof(PanelMessage));
    }
  }
  Cluster::arrive();
}

// Sends it to every `stride`th block from `first` on.
TSR_DEVICE void send_rounding(Round& round, int row, Rounding rounding, int first, int stride) {
#pragma unroll 1
  for (unsigned to = first; to < Cluster::size(); to += stride)
    Cluster::send(to, round.roundings[row], rounding, round.before);
}

// Records the findings of the rows that this block owns. Returns whether the panel must be cast
// again, and if so sends those rows' new scales and keys.
TSR_DEVICE bool record_findings(Inbox& inbox, Panel const& panel, int attempt) {
  Round const& round = inbox.rounds[attempt];
  PanelMessage const merged = merge_panel_messages(round);
  bool const again = merged.misfit && attempt == 0;
  PanelInfo& info = panel.info();
  unsigned const t = opaque(threadIdx.x), row = Cluster::rank() * owned_rows() + t;
  if (t == kThreads - 1 && Cluster::rank() == 0) {
    info.commonest = merged.commonest, info.uneven = merged.uneven;
    info.occupied = merged.occupied, info.not_finite = merged.not_finite;
  }
  if (t < owned_rows()) {
    RowMessage const found = merge_row_messages(inbox, t);
    float const top = __uint_as_float(found.top);
    info.maxima[row] = top, panel.operand.tiny[panel.slot(row)] = found.tiny;
    if (auto const [guess, key] = round.roundings[row]; again)
      send_rounding(inbox.rounds[1], row, {own_root(top, guess), key + found.digest}, 0, 1);
  }
  return again;
}

template <Mode M>
TSR_DEVICE void cast_whole(Shared& shared, CastParams const& params, int block) {
  __shared__ Inbox inbox;
  auto own_panel = [&] { return panel_at(params, opaque(block) >> Cluster::log_size()); };
  init_mbarriers(inbox);
  pdl_wait();
  // There are at most two attempts. On other GPUs, one copy of the code for both would spill.
  constexpr bool kUnrolls = __CUDA_ARCH_LIST__ != 900;
#pragma unroll(kUnrolls ? 2 : 1)
  for (int attempt = 0; !kUnrolls || attempt < 2; ++attempt) {
    Panel const panel = own_panel();
    Round& round = inbox.rounds[attempt];
    bool const samples = attempt == 0 && threadIdx.x < owned_rows() * Sample::kLanesPerRow;
    Sample const sample(params, panel, Cluster::rank() * owned_rows(), samples);
    Walk walk(params, panel, Cluster::rank(), Cluster::size());
    bool is_uneven = attempt;
    if (attempt == 0) shared.found.clear(), Cluster::wait();
    if (__any_sync(kWholeWarp, samples)) {
      Rounding const rounding = sample.rounding<M>(panel);
      send_rounding(round, sample.row, rounding, threadIdx.x % Sample::kLanesPerRow,
                    Sample::kLanesPerRow);
      sample.record(panel, rounding);
      is_uneven = sample.record_level(panel);
    }
    if (attempt == 0) clear_flags(params.flags);
    Cluster::receive(round.before);
    if (threadIdx.x == 0) shared.again = attempt;
    if (threadIdx.x >= kTile) set_scales<M>(shared, round.roundings, panel, Cluster::rank() == 0);
    if (__syncthreads_or(is_uneven) && threadIdx.x == 0) shared.found.uneven = 1;
    if (attempt == 0)
      rank_keys<M>(shared, panel, Cluster::rank() * owned_rows(), Cluster::log_size());
    cast_steps<M>(shared, params, panel, walk);
    send_findings(inbox, round, shared.found);
    Cluster::receive(round.after);
    if (!record_findings(inbox, own_panel(), attempt)) return;
  }
}

}  // namespace tsr::casting
