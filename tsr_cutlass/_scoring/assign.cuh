// Takes the place of scoring when there is no first pass. It gives each tile an engine, and tries
// the guard's test by samples. Usually that clears them all, and the guard has nothing to do.
#pragma once

#include "engines.cuh"
#include "summary.cuh"

namespace tsr::assigning {

static_assert(kAssignThreads == 2 * kAssignSide * 32, "a warp for each panel of a square");

// A block takes a square of tiles.
TSR_DEVICE void assign(AssignJob const& job) {
  __shared__ Summary summaries[2][kAssignSide];
  __shared__ bool finite[2][kAssignSide];
  int const t = threadIdx.x, is_b = t / 32 / kAssignSide, own = t / 32 % kAssignSide;
  Tile const square = tile_at(blockIdx.x, blocks_of(job.tiles_down, kAssignSide),
                              blocks_of(job.tiles_across, kAssignSide));
  Operand const& x = is_b ? job.b : job.a;
  int const number = min((is_b ? square.column : square.row) * kAssignSide + own, x.panels - 1);
  int const panel = panel_of(job, x, square.batch, number);
  Tile const tile = {square.batch, square.row * kAssignSide + t / kAssignSide,
                     square.column * kAssignSide + t % kAssignSide};
  int const index = index_of(job, tile);
  int const in_order = index_of(job, tile_at(job, TileList{}, min(index, job.tiles - 1)));
  begin_kernel();

  PanelRecords records;
  records.read(x, true, panel);
  bool const all_finite = !x.surveys[panel].not_finite;
  Summary const summary = summarise(records, true, job.need_per_tiny);
  if (t % 32 == 0) summaries[is_b][own] = summary, finite[is_b][own] = all_finite;
  __syncthreads();
  if (t >= kAssignSide * kAssignSide || tile.row >= job.tiles_down ||
      tile.column >= job.tiles_across)
    return;

  // The usual engine's list has every tile, unless the guard writes the lists anew.
  job.usual.indices[index] = in_order;
  if (index == 0) *job.usual.length = job.tiles;
  int const row = t / kAssignSide, column = t % kAssignSide;
  unsigned const hazards = finite[0][row] && finite[1][column] ? 0 : kNotFinite;
  bool const mirrored = is_mirrored(job, tile.row, tile.column);
  job.scores[index] = mirrored ? 0 : nan("");
  job.engines[index] = mirrored ? kFp16Engine : job.by_hazards[hazards];
  job.fallbacks[index] = job.by_hazards[hazards | kWideRange];
  if (mirrored || hazards || !samples_clear(summaries[0][row], summaries[1][column], job.k))
    *job.flagged = 1;
}

}  // namespace tsr::assigning

TSR_KERNEL(assign, tsr::kAssignThreads)(TSR_ARGUMENT(tsr::AssignJob) job) {
  tsr::assigning::assign(job);
}
