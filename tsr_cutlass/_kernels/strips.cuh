// Drives an epilogue visitor tree over accumulators. Every Tensor Core kernel ends here.
#pragma once

#include "pilot.cuh"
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
constexpr int kStagingPitch = kStepColumns + 8;
using Staging = float[kStripRows][kStagingPitch];

// An MMA leaves a thread pairs of columns in two rows. Passing them through shared memory gives it
// one column instead, so that every load and store of the tree is coalesced at any alignment.
//
// A warp's part of the result starts at `corner`, and is Down x Across strips of `Steps` steps.
// `accumulator(strip, block, i)` is value i of a strip's 16 x 8 block, and `squares` holds the sums
// of squared checkpoints in the thread's two rows of each strip.
template <class Tree, bool Split, int Down, int Across, int Steps, class Accumulator>
TSR_DEVICE void finish_strips(Call const& call, Tile corner, float2 const* squares, Staging& staging,
                              Accumulator accumulator) {
  int const lane = threadIdx.x % 32;
  int64_t const panel_a = panel_of(call, call.a, corner.batch, corner.row / kTile);
  int64_t const first_b = panel_of(call, call.b, corner.batch, 0);

  auto finish = [&](int number, int row, int column, bool whole) {
    Strip strip(call, corner.batch, row, column, Steps, whole);
    strip.row_roots = (Split ? call.a.split_roots : call.a.roots) + panel_a * kTile + row % kTile;
    strip.column_roots = (Split ? call.b.split_roots : call.b.roots) + first_b * kTile + column;
    float const unit = call.a.units[panel_a];
    int const exponent = norm_exponent(call.alpha, unit, call.b.units[first_b + column / kTile], sizeof(Real) == 8);
    strip.norm_factor = sizeof(Real) == 8 ? Real(wide_power_of_two(exponent)) : power_of_two(exponent);
    if constexpr (!Split) {
      float2 own = {};
      cute::for_each(cute::make_seq<Down * Across>{}, [&](auto i) {
        float2 const candidate = squares[i];
        if (i == number) own = candidate;
      });
      float const upper = weight_of(strip.row_roots[lane / 4], unit);
      float const lower = weight_of(strip.row_roots[lane / 4 + 8], unit);
      strip.checkpoints = own.x * upper * upper + own.y * lower * lower;
    }

    float* const pairs = &staging[lane / 4][lane % 4 * 2];
    visit_strip<Tree>(strip, [&](int step) {
      __syncwarp();
      // Registers need constant indices.
      cute::for_each(cute::make_seq<Down * Across * Steps * 8>{}, [&](auto pair) {
        constexpr int kPair = decltype(pair)::value, kStrip = kPair / 8 / Steps;
        constexpr int kBlock = kPair / 2 % (4 * Steps), kHalf = kPair % 2;
        float2 const values = {accumulator(kStrip, kBlock, 2 * kHalf), accumulator(kStrip, kBlock, 2 * kHalf + 1)};
        if (kPair / 8 != number * Steps + step) return;
        *reinterpret_cast<float2*>(pairs + 8 * kHalf * kStagingPitch + kBlock % 4 * 8) = values;
      });
      __syncwarp();
      cutlass::Array<float, kStripRows> values;
#pragma unroll
      for (int i = 0; i < kStripRows; ++i) values[i] = staging[i][lane];
      return values;
    });
  };

#pragma unroll 1
  for (int number = 0; number < Down * Across; ++number) {
    int const row = corner.row + number % Down * kStripRows;
    int const column = corner.column + number / Down * Steps * kStepColumns;
    if (row + kStripRows <= call.m && column + Steps * kStepColumns <= call.n) {
      finish(number, row, column, true);
    } else if (row < call.m && column < call.n) {
      finish(number, row, column, false);
    }
  }
}

// Asks L2, before the mainloop, for the matrices that the tree will read in kTile x Columns.
template <int Columns, int Threads>
TSR_DEVICE void prefetch_operands(Call const& call, Tile at, int thread) {
  auto prefetch = [&](Matrix const& x) {
    if (!x.data || x.column_stride != 1) return;
    Real const* corner = address<Real>(x, call.batch, at.batch, at.row, at.column);
    constexpr int kPerLine = 128 / sizeof(Real), kLines = Columns / kPerLine;
    int const rows = min(call.m - at.row, x.row_stride ? kTile : 1);
#pragma unroll 1
    for (int line = thread; line < rows * kLines; line += Threads) {
      int const i = line / kLines, j = line % kLines * kPerLine;
      if (at.column + j >= call.n) continue;
      asm volatile("prefetch.global.L2 [%0];" ::"l"(corner + i * x.row_stride + j));
    }
  };
  prefetch(call.c);
#pragma unroll
  for (int i = 0; i < kOperands; ++i) prefetch(call.operands[i]);
}

}  // namespace tsr
