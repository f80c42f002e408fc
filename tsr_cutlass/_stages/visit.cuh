// Drives an epilogue's visitor tree.
#pragma once

#include "visitor.cuh"

namespace tsr {

// Runs the tree's callbacks over one strip. `walk(visit)` must call visit(step, fetch) for each
// step in turn, where `fetch()` gives the thread's column of that step.
template <class Tree, class Walk>
TSR_DEVICE void walk_strip(Strip const& strip, Walk walk) {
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
  walk([&](int step, auto fetch) {
    callbacks.begin_loop(0, step);
    callbacks.visit(fetch(), 0, 0, step);
    callbacks.end_loop(0, step);
  });
  callbacks.end();
}

// The same in a loop. `fetch(step)` gives the thread's column of that step.
template <class Tree, class Fetch>
TSR_DEVICE void visit_strip(Strip const& strip, Fetch fetch) {
  walk_strip<Tree>(strip, [&](auto visit) {
#pragma unroll 1
    for (int step = 0; step < strip.steps; ++step) visit(step, [&] { return fetch(step); });
  });
}

}  // namespace tsr
