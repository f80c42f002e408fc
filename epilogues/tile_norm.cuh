// The visitor that takes each output tile's norm, for the scoring kernel. It is also the model for
// a node of your own: state lives in members, `visit` sees the values, and `end` writes the result.
#pragma once

#include "visitor.cuh"

namespace tsr {

struct TileNorm : Callbacks {
  using Callbacks::Callbacks;
  float squares = 0;

  template <class Accumulators>
  TSR_DEVICE Fragment visit(Accumulators const&, int, int, int step, Fragment const& values) {
    float chains[2] = {};
    strip.for_each_row(step, [&](int i) {
      float const scaled = float(values[i] * strip.norm_factor);  // its square stays in range
      chains[i % 2] = fmaf(scaled, scaled, chains[i % 2]);
    });
    squares += chains[0] + chains[1];
    return values;
  }

  // Each step of a tile has a slot, so the sum needs no atomics and its bits repeat. A strip puts
  // its sums in its first slot and clears its others.
  TSR_DEVICE void end() {
    Call const& call = *strip.call;
    float2 const sums = {warp_sum(squares), warp_sum(strip.checkpoints)};
    int64_t const tile =
        index_of(call, {strip.batch, strip.row / kTile, strip.first_column / kTile});
    int const slot =
        strip.row % kTile / kStripRows * kStepsAcross + strip.first_column % kTile / kStepColumns;
    if (int const lane = threadIdx.x % 32; lane < strip.steps) {
      call.norms[tile * kStepsInTile + slot + lane] = lane == 0 ? sums : float2{};
    }
  }
};

}  // namespace tsr
