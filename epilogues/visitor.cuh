// What a visitor node sees. The including file defines tsr::Real, which is float or double, and
// tsr::Stored, the type of the result.
//
// The tree is CUTLASS's, with its callbacks: begin, then begin_loop, visit and end_loop for each
// step, then end. One warp runs it over a strip of 16 rows, in steps of 32 columns, and each lane
// holds one column. That is the same on every architecture and in every engine.
#pragma once

#include "cutlass/cutlass.h"
#include "cute/tensor.hpp"
#include "cutlass/numeric_conversion.h"
#include "cutlass/epilogue/fusion/sm90_visitor_tma_warpspecialized.hpp"
#include "gemm.cuh"

namespace tsr {

// Entry i is in row strip.row + i and column strip.column(step).
using Fragment = cutlass::Array<Real, kStripRows>;

struct Strip {
  Call const* call;
  int batch, row, first_column;
  int steps;   // those that reach into the matrix
  bool whole;  // known at compile time to lie inside the matrix

  float* scratch = nullptr;  // a step's worth of shared memory, for the length of one `visit`

  // Only the Tensor Core kernels set these.
  float const *row_roots = nullptr, *column_roots = nullptr;
  Real norm_factor = 0;
  float checkpoints = 0;

  TSR_DEVICE Strip(Call const& call, int batch, int row, int column, int width, bool whole)
      : call(&call),
        batch(batch),
        row(row),
        first_column(column),
        steps(whole ? width : min(width, blocks_of(call.n - column, kStepColumns))),
        whole(whole) {}

  TSR_DEVICE int column(int step) const {
    return first_column + step * kStepColumns + threadIdx.x % 32;
  }

  // How many of the thread's entries lie inside the matrix. The rest hold arbitrary values.
  TSR_DEVICE int rows(int step) const {
    return whole ? kStripRows : column(step) < call->n ? min(kStripRows, call->m - row) : 0;
  }

  // Calls act(i) on those entries.
  template <class Act>
  TSR_DEVICE void for_each_row(int step, Act act) const {
    int const count = rows(step);
#pragma unroll
    for (int i = 0; i < kStripRows; ++i) {
      if (i < count) act(i);
    }
  }

  // Of the thread's first entry in `x`.
  template <class T>
  TSR_DEVICE T* address(Matrix const& x) const {
    return tsr::address<T>(x, call->batch, batch, row, column(0));
  }

  TSR_DEVICE Fragment load(Real const* first, Matrix const& x, int step,
                           int step_width = kStepColumns) const {
    Real const* from = first + step * step_width * x.column_stride;
    Fragment values;
    if (x.row_stride == 0) {
      values.fill(rows(step) ? *from : 0);
    } else {
      values.clear();
      for_each_row(step, [&](int i) { values[i] = *from, from += x.row_stride; });
    }
    return values;
  }

  // If `x` is a row, loads its value for a later step, so that the present one hides the wait.
  TSR_DEVICE void look_ahead(Real& to, Real const* first, Matrix const& x, int step,
                             int step_width = kStepColumns) const {
    if (x.data && !x.row_stride && step < steps && rows(step))
      to = first[step * step_width * x.column_stride];
  }
};

// The base of a node's callbacks. A node adds `visit(accumulators, _, _, step, inputs...)`.
struct Callbacks : cutlass::epilogue::fusion::EmptyConsumerStoreCallbacks {
  Strip strip;

  TSR_DEVICE explicit Callbacks(Strip const& strip) : strip(strip) {}
};

// Makes a CUTLASS visitor node of its callbacks. The strip is the thread's coordinate tensor.
template <class NodeCallbacks>
struct Node : cutlass::epilogue::fusion::Sm90VisitorImpl<> {
  using Sm90VisitorImpl<>::Sm90VisitorImpl;

  template <bool ReferenceSrc, class... Args>
  TSR_DEVICE auto get_consumer_store_callbacks(
      cutlass::epilogue::fusion::ConsumerStoreArgs<Args...> const& args) {
    return NodeCallbacks(args.tCcD);
  }
};

}  // namespace tsr
