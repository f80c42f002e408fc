// Drives an epilogue visitor tree over accumulators. Every Tensor Core kernel ends here.
#pragma once

#include "visitor.cuh"

namespace tsr {

// Runs the tree's callbacks over one strip. `fetch(step)` gives the thread's column of that step.
template <class Tree, class Fetch>
TSR_DEVICE void visit_strip(Strip const& strip, Fetch fetch) {
  Call const& call = *strip.call;
  int unused = 0;
  cutlass::epilogue::fusion::ConsumerStoreArgs const args(
      cute::make_shape(call.m, call.n, call.k, call.batch.count),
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

// One warp's scratch. The padding keeps a half-warp's pairs in distinct banks.
using Staging = float[kStripRows][kStepColumns + 8];

// An MMA leaves a thread pairs of columns in two rows. Passing them through shared memory gives it
// one column instead, so that every load and store of the tree is coalesced at any alignment.
// `accumulator(block, i)` is value i of the strip's 16 x 8 block, and `squares` are the sums of
// squared checkpoints in the thread's two rows.
template <class Tree, int Steps, class Accumulator>
TSR_DEVICE void finish_strip(Call const& call, bool is_split, int batch, int row, int column,
                             float2 squares, Staging& staging, Accumulator accumulator) {
  if (row >= call.m || column >= call.n) return;
  int const lane = threadIdx.x % 32;
  Strip strip(call, batch, row, column, Steps);
  int64_t const panel_a = panel_of(call, call.a, batch, row / kTile);
  int64_t const panel_b = panel_of(call, call.b, batch, column / kTile);
  strip.row_roots = (is_split ? call.a.split_roots : call.a.roots) + panel_a * kTile + row % kTile;
  strip.column_roots =
      (is_split ? call.b.split_roots : call.b.roots) + panel_b * kTile + column % kTile;
  float const unit = call.a.units[panel_a];
  strip.norm_root = norm_root(call.alpha, unit, call.b.units[panel_b]);
  if (!is_split) {
    float const upper = weight_of(strip.row_roots[lane / 4], unit);
    float const lower = weight_of(strip.row_roots[lane / 4 + 8], unit);
    strip.checkpoints = squares.x * upper * upper + squares.y * lower * lower;
  }

  visit_strip<Tree>(strip, [&](int step) {
    __syncwarp();
    cute::for_each(cute::make_seq<Steps * 8>{}, [&](auto pair) {  // registers need constant indices
      constexpr int kBlock = decltype(pair)::value / 2, kHalf = decltype(pair)::value % 2;
      float2 const values = {accumulator(kBlock, 2 * kHalf), accumulator(kBlock, 2 * kHalf + 1)};
      if (kBlock / 4 != step) return;
      *reinterpret_cast<float2*>(&staging[lane / 4 + 8 * kHalf][kBlock % 4 * 8 + lane % 4 * 2]) =
          values;
    });
    __syncwarp();
    cutlass::Array<float, kStripRows> values;
#pragma unroll
    for (int i = 0; i < kStripRows; ++i) values[i] = staging[i][lane];
    return values;
  });
}

// Asks, before the mainloop, for what the tree will read from a block of kTile x Columns.
template <int Columns, int Threads>
TSR_DEVICE void prefetch_operands(Call const& call, bool is_split, int batch, int row, int column,
                                  int thread) {
  if (row >= call.m) return;
  auto into_l1 = [](void const* p) { asm volatile("prefetch.global.L1 [%0];" ::"l"(p)); };
  int const sector = thread * 8;
  auto scales = [&](Operand const& x, int first, int count) {
    if (sector >= count || first + sector >= x.rows) return;
    int64_t const panel = panel_of(call, x, batch, (first + sector) / kTile);
    into_l1((is_split ? x.split_roots : x.roots) + panel * kTile + (first + sector) % kTile);
    into_l1(x.units + panel);
  };
  scales(call.a, row, kTile), scales(call.b, column, Columns);

  auto matrix = [&](Matrix const& x) {
    if (!x.data || x.column_stride != 1) return;
    Real const* corner = address<Real>(x, call.batch, batch, row, column);
    if (x.row_stride == 0) {
      if (sector < min(Columns, call.n - column)) into_l1(corner + sector);
      return;
    }
#pragma unroll 1
    for (int line = thread; line < kTile * Columns / 32; line += Threads) {
      int const i = line / (Columns / 32), j = line % (Columns / 32) * 32;
      if (row + i >= call.m || column + j >= call.n) continue;
      asm volatile("prefetch.global.L2 [%0];" ::"l"(corner + i * x.row_stride + j));
    }
  };
  matrix(call.c);
#pragma unroll
  for (int i = 0; i < kOperands; ++i) matrix(call.operands[i]);
}

// Adds `part` to `total`, and leaves in `part` what that addition rounded away. The next product
// accumulates on top of it, so a sum of any length is compensated with no further registers.
TSR_DEVICE void promote(float& total, float& part) {
  float const sum = total + part;
  part -= sum - total;
  total = sum;
}

}  // namespace tsr
