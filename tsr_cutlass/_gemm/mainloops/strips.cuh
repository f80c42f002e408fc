// Passes accumulators to the epilogue's visitor tree, one strip of 16 rows at a time. The first
// pass and the split engine both end here.
#pragma once

#include "cp_async.cuh"
#include "visit.cuh"

namespace tsr {

// One warp's scratch, for a part of the result of at most Rows x Columns.
template <int Rows, int Columns>
struct alignas(16) Staging {
  static_assert(Rows <= kTile && Columns <= 2 * kTile);
  float values[kStripRows][kStepColumns];  // see `swizzled`
  float row_roots[Rows], column_roots[Columns], row_unit, column_units[2];
};

// Keeps the pairs that a half-warp stores, in four rows, in distinct banks.
TSR_DEVICE int swizzled(int row, int column) { return column ^ row % 4 * 8; }

// Starts to fetch all the scales of a warp's part. Later, each load would wait behind the stores.
template <int Rows, int Columns>
TSR_DEVICE void fetch_scales(TensorCall const& call, Tile corner, Staging<Rows, Columns>& staging) {
  if (corner.row >= call.m || corner.column >= call.n) return;
  int const lane = own_lane(), tile = unsigned(corner.column) / kTile;
  int64_t const first_a = panel_of(call, call.a, corner.batch, 0);
  int64_t const first_b = panel_of(call, call.b, corner.batch, 0);
  __syncwarp();
  if (4 * lane < Rows)
    cp_async<16>(staging.row_roots + 4 * lane,
                 call.a.roots + first_a * kTile + corner.row + 4 * lane);
#pragma unroll
  for (int across = 0; across < Columns; across += kTile) {
    int const own = across + 4 * lane, column = corner.column + own;
    if (own < Columns && column < call.n)
      cp_async<16>(staging.column_roots + own, call.b.roots + first_b * kTile + column);
  }
  if (lane == 0)
    cp_async<4>(&staging.row_unit, call.a.units + first_a + unsigned(corner.row) / kTile);
  if (lane < 2 && tile + lane < call.tiles_across)
    cp_async<4>(staging.column_units + lane, call.b.units + first_b + tile + lane);
  cp_async_commit();
}

// Brings into L1 the part's columns of each operand that is a row, such as a bias. The epilogue
// would otherwise wait for L2, with nothing to do. The copies themselves are never read.
template <int Rows, int Columns>
TSR_DEVICE void fetch_rows(Call const& call, Tile corner, Staging<Rows, Columns>& staging) {
  constexpr int kApart = Columns / 32;  // at most a sector of floats
  static_assert(kUnpairedOperands < 1 << kStripRows - 1);
  int const lane = own_lane(), column = corner.column + lane * kApart;
  if (corner.row >= call.m || column >= call.n) return;
  auto fetch_row = [&](Matrix const& x, int place) {
    if (x.data && !x.row_stride)
      cp_async<4>(&staging.values[place][lane],
                  address<Real>(x, call.batch, corner.batch, 0, column));
  };
  fetch_row(call.c, 0);
#pragma unroll
  for (int i = 0; kUnpairedOperands >> i; ++i) {
    if (kUnpairedOperands >> i & 1) fetch_row(call.operands[i], i + 1);
  }
}

TSR_DEVICE int steps_to_next_tile(int column) {
  return (kTile - unsigned(column) % kTile) / kStepColumns;
}

// Calls act(Int<index>{}), since registers need constant indices.
template <int Begin, int End, class Act>
TSR_DEVICE void with_index(int index, Act act) {
  if constexpr (End - Begin == 1) {
    act(cute::Int<Begin>{});
  } else if (constexpr int kMiddle = (Begin + End) / 2; index < kMiddle) {
    with_index<Begin, kMiddle>(index, act);
  } else {
    with_index<kMiddle, End>(index, act);
  }
}

// A warp's part of the result starts at `corner`, and its scales are being fetched. It is `Down`
// strips high and `steps` wide, of at most `Steps`, and reaches into at most `Across` tiles. A
// strip ends where its tile does. `accumulator(down, block, i)` is value i of a 16 x 8 block, and
// `squares(strip)` gives the sums of squared checkpoints in the thread's two rows.
template <class Tree, bool Checkpoints, int Down, int Across, int Steps, class Scratch,
          class Accumulator, class Squares>
TSR_DEVICE void finish_strips(TensorCall const& call, Tile const& corner, int steps,
                              Scratch& staging, Accumulator accumulator, Squares squares) {
  if (corner.row >= call.m || corner.column >= call.n) return;
  cp_async_wait<0>();
  __syncwarp();
  int const lane = own_lane();

  // An MMA leaves a thread pairs of columns in two rows. Passing them through shared memory gives
  // it one column instead, so that every load and store of the tree is coalesced at any alignment.
  auto put = [&](auto index) {
    constexpr int kDown = index / Steps, kFirstBlock = index % Steps * 4;
    __syncwarp();
#pragma unroll
    for (int pair = 0; pair < 8; ++pair) {
      int const block = pair / 2, lower = pair % 2;
      int const column = swizzled(lane / 4, block * 8) + lane % 4 * 2;
      *reinterpret_cast<float2*>(&staging.values[lane / 4 + 8 * lower][column]) = {
          accumulator(kDown, kFirstBlock + block, 2 * lower),
          accumulator(kDown, kFirstBlock + block, 2 * lower + 1)};
    }
  };
  auto take = [&] {
    cutlass::Array<float, kStripRows> values;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kStripRows; ++i) values[i] = staging.values[i][swizzled(i, lane)];
    return values;
  };

  // The steps stay in a loop. Written out they are no faster, since L2 bounds the stores, and
  // fetching their instructions for the first time costs 8 us.
  auto finish = [&](int number, int first, int count, bool whole) {
    Strip strip(call, corner.batch, corner.row + number % Down * kStripRows,
                corner.column + first * kStepColumns, count, whole);
    strip.scratch = staging.values[0];
    strip.row_roots = staging.row_roots + number % Down * kStripRows;
    strip.column_roots = staging.column_roots + first * kStepColumns;
    float const unit = staging.row_unit;
    int const exponent =
        norm_exponent(call.alpha, unit, staging.column_units[number / Down], sizeof(Real) == 8);
    strip.norm_factor =
        sizeof(Real) == 8 ? Real(wide_power_of_two(exponent)) : power_of_two(exponent);
    if constexpr (Checkpoints) {
      float2 own = {};
      cute::for_each(cute::make_seq<Down * Across>{}, [&](auto i) {
        float2 const candidate = squares(i);
        if (i == number) own = candidate;
      });
      float const* const roots = strip.row_roots + own_lane() / 4;  // with `lane`, sm_86 spills
      float const upper = weight_of(roots[0], unit), lower = weight_of(roots[8], unit);
      strip.checkpoints = own.x * upper * upper + own.y * lower * lower;
    }
    visit_strip<Tree>(strip, [&](int step) {
      with_index<0, Down * Steps>(number % Down * Steps + first + step, put);
      return take();
    });
  };

#pragma unroll 1
  for (int number = 0; number < Down * Across; ++number) {
    int const row = corner.row + number % Down * kStripRows;
    int const in_first = Across == 1 ? steps : min(steps, steps_to_next_tile(corner.column));
    int const first = number < Down ? 0 : in_first;
    int const count = number < Down ? in_first : steps - in_first;
    int const column = corner.column + first * kStepColumns;
    if (count == 0) break;
    if (row + kStripRows <= call.m && column + count * kStepColumns <= call.n) {
      finish(number, first, count, true);
    } else if (row < call.m && column < call.n) {
      finish(number, first, count, false);
    }
  }
}

}  // namespace tsr
