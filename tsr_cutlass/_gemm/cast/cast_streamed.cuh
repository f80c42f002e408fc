// With fused conversion, the cast only samples the long operand's rows.
#pragma once

#include "summary.cuh"
#include "survey.cuh"

namespace tsr::casting {

// One block per panel. The first pass fills in the maxima, the tiny values and the summary.
template <Mode M>
TSR_DEVICE void survey_streamed(Shared& shared, CastJob const& call, int number) {
  __shared__ float roots[kTile];
  if (number >= call.streamed.panels) return;
  Panel const panel(call, call.streamed.is_b ? call.b : call.a, number);
  Sample const sample(call, panel, 0);
  Rounding const rounding = sample.rounding<M, false>(panel);
  shared.found.clear();
  shared.keys[sample.row] = rounding.key, roots[sample.row] = rounding.root;
  sample.record(panel, rounding);
  sample.record_level(panel);
  __syncthreads();
  rank_keys<M>(shared, panel, 0, 0);
  __syncthreads();
  int const t = afresh(threadIdx.x);
  if (t >= kTile) return;
  float const unit = unit_of([&](int row) { return roots[row]; });
  Survey& survey = panel.survey();
  panel.operand.tiny[panel.slot(t)] = 0, survey.maxima[t] = 0;
  if (t != 0) return;
  survey.commonest = shared.found.commonest, survey.occupied = ~0u, survey.not_finite = 0;
  panel.operand.units[number] = unit;
  static_cast<Summary*>(call.streamed.summaries)[number] = empty_summary(~0u);
}

}  // namespace tsr::casting
