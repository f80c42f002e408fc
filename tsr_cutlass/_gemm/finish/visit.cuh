// Drives an epilogue's visitor tree.
#pragma once

#include "visitor.cuh"

namespace tsr {

// Runs the tree's callbacks over one strip. `fetch(step)` gives the thread's column of that step.
template <class Tree, class Fetch>
TSR_DEVICE void visit_strip(Strip const& strip, Fetch fetch) {
  Call const& call = *strip.call;
  int unused = 0;
  cutlass::epilogue::fusion::ConsumerStoreArgs const args(
      cute::make_shape(call.m, call.n, call.k, call.batch.size),
      cute::Shape<cute::Int<kTile>, cute::Int<kTile>, cute::_1>{},
      cute::make_coord(strip.row / kTile, strip.first_column / kTile, cute::_, strip.batch), unused,
      cute::Shape<cute::Int<kStripRows>, cute::Int<kStepColumns>>{}, unused, unused, unused, strip,
      unused, unused, int(threadIdx.x % 32));
  auto callbacks = Tree().template get_consumer_store_callbacks<true>(args);
  callbacks.begin();
#pragma unroll 1
  for (int step = 0; step < strip.steps; ++step) {
    callbacks.begin_loop(0, step);
    callbacks.visit(fetch(step), 0, 0, step);
    callbacks.end_loop(0, step);
  }
  callbacks.end();
}

}  // namespace tsr
