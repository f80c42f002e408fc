// The argument blocks that the host fills in. abi.py reads this file to learn their layout, so it
// holds plain fields only, one to a line.
#pragma once

#include <cstdint>

#include "constants.cuh"

namespace tsr {

// Batch dimensions, innermost first.
struct Batch {
  int rank;
  int count;
  int shape[kMaxBatchRank];
};

// A strided stack of matrices. Strides count elements, and are zero along broadcast dimensions.
struct Matrix {
  void* data;  // null for a scalar, which is in `value`
  double value;
  int64_t row_stride;
  int64_t column_stride;
  int64_t batch_strides[kMaxBatchRank];
  int dtype;
};

// A, or B transposed: `count` distinct matrices of `rows` rows of length K. Arrays that are per row
// are padded to whole panels.
struct Operand {
  Matrix source;       // float32
  Matrix exact;        // what the FP64 engine reads
  void* half;          // FP16, [matrix][row][pitch]
  void* split;         // FP16, [matrix][row][2 * pitch], in runs of 16 high then 16 low parts
  float* roots;        // per row, the square root of `half`'s scale; zero for a zero row
  float* split_roots;  // the same for `split`
  float* maxima;       // per row
  float* units;        // per panel, its largest root: statistics are in units of that scale
  uint2* stats;        // per (panel, k): see stats.cuh
  int* redo;           // per panel: a guessed scale was wrong
  int* needed;         // per panel: the split engine reads it
  int index_strides[kMaxBatchRank];  // from a batch position to one of the `count` matrices
  int count;
  int rows;
  int panels;
  int prepared;  // cast by an earlier call
  unsigned salt;
};

struct Counters {
  int hopeless;              // pilots whose sample missed the tolerance
  int redo;                  // some panel must be cast again
  int scored;                // scoring blocks that have finished
  int flagged;               // some tile was not accepted
  int begun;                 // tiles that the split engine has begun
  int listed[kShortEngine];  // the length of each engine's list
};

struct Call {
  Operand a;
  Operand b;
  Matrix c;  // null when beta is zero
  Matrix out;
  Matrix raw;    // where the FP32 and FP64 engines and the short paths put alpha*A*B + beta*C
  Matrix parts;  // `raw`, or when K is sliced, dense room for every slice of it
  Matrix operands[kMaxOperands];
  Matrix outputs[kMaxOutputs];  // for a reduction, its partial results
  Batch batch;
  double alpha;
  double beta;
  double tau;
  double atol;
  int64_t slice_stride;  // in `parts`

  int* flags;  // `flag_count` words that start as zero: counters, redo and needed
  Counters* counters;
  float2* norms;     // per (tile, step): the squares of the result, and of the checkpoints
  float* sums;       // per tile: see stats.cuh
  double* scores;    // per tile
  uint8_t* engines;  // per tile
  uint8_t* unmet;    // per tile
  int* lists;        // the flagged tiles, engine after engine; null when one engine takes all
  int flag_count;

  int m;
  int n;
  int k;
  int pitch;  // K rounded up
  int tiles;  // in the whole batch
  int slices;
  int slice_depth;
  int raster;  // rows of tiles that the first pass walks together

  int pilots;  // blocks of the cast that run pilot.cuh

  int has_first_pass;
  int has_tolerance;
  int may_split;
  int may_use_fp64;
  int wide;            // the operands are float64
  int rounds_to_fp32;  // the result is float32 or complex64, even if `wide`
};

// One job for the convert kernel.
struct Copy {
  Matrix from;
  Matrix to;
  Batch batch;
  double real;  // the factor for a complex copy
  double imaginary;
  int rows;  // of `from`
  int columns;
  int form;
};

// One job for the fold kernel: [matrix][rows][columns] partial results, reduced in blocks.
struct Fold {
  void* partials;
  void* results;
  int64_t count;  // of results
  int rows;
  int columns;
  int block_rows;
  int block_columns;
  int is_max;
  int wide;
};

}  // namespace tsr
