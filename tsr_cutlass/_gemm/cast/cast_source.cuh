// How the first pass's cast divides an operand: into panels, and each panel into steps along K.
#pragma once

#include "gemm.cuh"
#include "row_reader.cuh"

namespace tsr::casting {

using namespace reading;

// A step is one panel by kCastDepth of K, and a thread takes kRows by kRun of that.
constexpr int kRowGroups = kTile / kRows, kRuns = kCastDepth / kRun;
constexpr int kThreads = kRowGroups * kRuns;
static_assert(kThreads == kCastThreads);

// Such a type has no more significant bits than FP16.
TSR_DEVICE bool is_narrow(Matrix const& x) {
  return kAnyType && x.dtype != kFloat32 && x.dtype != kFloat64;
}

// A thread's group of rows and run of K, in a step. Adjacent lanes read adjacent memory.
struct Place {
  unsigned group, run;

  TSR_DEVICE explicit Place(Matrix const& source) {
    unsigned const t = opaque(threadIdx.x);
    bool const along_k = is_along_k(source);
    group = along_k ? t / kRuns : t % 8 + t / 64 * 8;
    run = along_k ? t % kRuns : t / 8 % 8;
  }
};

struct Panel {
  Operand const& operand;
  int number;         // among all of the operand's
  int rows;           // that lie in the matrix
  int64_t first_row;  // among the rows of all its matrices
  int64_t origin;     // that row's offset in the source

  TSR_DEVICE Panel(CastParams const& params, Operand const& x, int number)
      : operand(x), number(number) {
    int const matrix = params.batch.rank ? number / x.panels : 0,
              within = number - matrix * x.panels;
    rows = extent(x.rows, within);
    first_row = int64_t(matrix) * x.rows + within * kTile;
    origin = origin_of(params.batch, x, x.source, matrix) + within * kTile * x.source.row_stride;
  }

  TSR_DEVICE RowReader reader(int row, int k) const {
    return {operand.source, origin + row * operand.source.row_stride, rows - row, k};
  }

  TSR_DEVICE PanelInfo& info() const { return operand.infos[number]; }

  // Where a row lies in the arrays that are padded to whole panels.
  TSR_DEVICE int64_t slot(int row) const { return int64_t(number) * kTile + row; }
};

TSR_DEVICE int panels_to_cast(Operand const& x) { return x.prepared ? 0 : x.matrices * x.panels; }

// Panels of A and B alternate, last ones first, so that the GEMM finds its first panels in L2.
TSR_DEVICE Panel panel_at(CastParams const& params, int work_id) {
  int const in_a = panels_to_cast(params.a), in_b = panels_to_cast(params.b),
            pairs = min(in_a, in_b);
  int const place = in_a + in_b - 1 - work_id;
  bool const paired = place < 2 * pairs, is_a = paired ? place % 2 : in_a > in_b;
  return {params, is_a ? params.a : params.b, paired ? place / 2 : place - pairs};
}

}  // namespace tsr::casting
