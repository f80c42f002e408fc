// Copies an array that the other kernels cannot read as it is: another type, an odd stride, complex
// values, or memory that the result will overwrite.
#pragma once

#include "element_types.cuh"

namespace tsr::converting {

// Up to kCopyRun entries of one row or column of the source, evenly spaced.
struct Run {
  int64_t from, to;  // the offsets of its first entry, and of the matrix that it goes to
  int row, column;   // of that entry
  int down, across;  // to the next
  int length;

  TSR_DEVICE int64_t step(Matrix const& x) const {
    return down * x.row_stride + across * x.column_stride;
  }
  TSR_DEVICE int64_t place(Matrix const& x, int i, int j) const {
    return to + i * x.row_stride + j * x.column_stride;
  }
};

template <class From, class To, class Convert>
TSR_DEVICE void copy_run(CopyParams const& params, Run const& run, Convert convert) {
  From const* from = static_cast<From const*>(params.source.data) + run.from;
  To* to = static_cast<To*>(params.to.data) + run.place(params.to, run.row, run.column);
  int64_t const from_step = run.step(params.source), to_step = run.step(params.to);
  From values[kCopyRun];
#pragma unroll
  for (int i = 0; i < kCopyRun; ++i, from += from_step) values[i] = i < run.length ? *from : From();
#pragma unroll
  for (int i = 0; i < kCopyRun; ++i, to += to_step) {
    if (i < run.length) *to = convert(values[i]);
  }
}

template <class From>
TSR_DEVICE void copy_reals(CopyParams const& params, Run const& run) {
  if (params.source.dtype == params.to.dtype) {
    copy_run<From, From>(params, run, [](From x) { return x; });
  } else if (params.to.dtype == kFloat64) {
    copy_run<From, double>(params, run, [](From x) { return double(as_float32(x)); });
  } else {
    copy_run<From, float>(
        params, run, [&](From x) { return params.form == kNarrowForm ? as_float32(x) : float(x); });
  }
}

template <class From>
TSR_DEVICE void copy_integers(CopyParams const& params, Run const& run) {
  if (params.source.dtype == params.to.dtype) {
    copy_run<From, From>(params, run, [](From x) { return x; });
  } else if (params.to.dtype == kFloat64) {
    copy_run<From, double>(params, run, [](From x) { return double(x); });
  } else {
    copy_run<From, float>(params, run, [](From x) { return float(x); });
  }
}

// The real and imaginary parts.
TSR_DEVICE double2 read(Matrix const& x, int64_t i) {
  auto at = [&](auto type, int64_t j) { return static_cast<decltype(type) const*>(x.data)[j]; };
  if (x.dtype == kComplex64) return {at(float(), 2 * i), at(float(), 2 * i + 1)};
  if (x.dtype == kComplex128) return {at(double(), 2 * i), at(double(), 2 * i + 1)};
  if (x.dtype == kFloat64) return {at(double(), i), 0};
  double2 z = {};
  with_real_type(x.dtype, [&](auto type) { z.x = float(at(type, i)); });
  return z;
}

// `i` counts real numbers, also in a complex array.
TSR_DEVICE void write(Matrix const& x, int64_t i, double value) {
  if (x.dtype == kFloat64 || x.dtype == kComplex128) {
    static_cast<double*>(x.data)[i] = value;
  } else {
    static_cast<float*>(x.data)[i] = float(value);
  }
}

TSR_DEVICE void copy_complex(CopyParams const& params, Run const& run, int entry) {
  int const row = run.row + entry * run.down, column = run.column + entry * run.across;
  auto to = [&](int i, int j) { return run.place(params.to, i, j); };
  double2 z = read(params.source, run.from + entry * run.step(params.source));
  if (params.real != 1 || params.imaginary != 0) {
    z = {z.x * params.real - z.y * params.imaginary, z.x * params.imaginary + z.y * params.real};
  }
  if (params.form == kPlainForm) {
    write(params.to, 2 * to(row, column), z.x), write(params.to, 2 * to(row, column) + 1, z.y);
  } else if (params.form == kPairForm) {
    write(params.to, to(row, 2 * column), z.x), write(params.to, to(row, 2 * column + 1), z.y);
  } else {  // a row of B transposed becomes the two rows that give a product's two parts
    write(params.to, to(2 * row, 2 * column), z.x),
        write(params.to, to(2 * row, 2 * column + 1), -z.y);
    write(params.to, to(2 * row + 1, 2 * column), z.y);
    write(params.to, to(2 * row + 1, 2 * column + 1), z.x);
  }
}

// Threads lie along the source's faster axis, and each takes a run of it.
TSR_DEVICE void convert(CopyParams const& params) {
  if (params.wanted && !*params.wanted) return;
  bool const by_rows =
      params.rows == 1 ||
      (params.columns > 1 && llabs(params.source.column_stride) <= llabs(params.source.row_stride));
  bool const is_real = params.form != kPairForm && params.form != kBlockForm &&
                       params.to.dtype != kComplex64 && params.to.dtype != kComplex128;
  int const inner = by_rows ? params.columns : params.rows,
            outer = by_rows ? params.rows : params.columns;
  int const shift = 32 - __clz(min(blocks_of(inner, kCopyRun), kUtilityThreads) - 1);
  int const lanes = 1 << shift, lines = kUtilityThreads >> shift;
  int64_t const across = (inner - 1) / (lanes * kCopyRun) + 1, down = blocks_of(outer, lines);
  for (int64_t item = blockIdx.x; item < across * down * params.batch.size; item += gridDim.x) {
    int const position = item / across / down;
    unsigned const thread = opaque(threadIdx.x);
    int const line = item / across % down * lines + (thread >> shift);
    int const first = item % across * lanes * kCopyRun + (thread & (lanes - 1));
    int const row = by_rows ? line : first, column = by_rows ? first : line;
    int const length = line < outer ? min((inner - first + lanes - 1) >> shift, kCopyRun) : 0;
    Run const run = {offset_of(params.source, params.batch, position, row, column),
                     batch_offset(params.batch, position, params.to.batch_strides),
                     row,
                     column,
                     by_rows ? 0 : lanes,
                     by_rows ? lanes : 0,
                     length};
    if (params.source.dtype == kBool) {
      copy_integers<uint8_t>(params, run);
    } else if (params.source.dtype == kInt32) {
      copy_integers<int32_t>(params, run);
    } else if (params.source.dtype == kInt64) {
      copy_integers<int64_t>(params, run);
    } else if (is_real) {
      with_real_type(params.source.dtype,
                     [&](auto type) { copy_reals<decltype(type)>(params, run); });
    } else {
#pragma unroll 1
      for (int entry = 0; entry < length; ++entry) copy_complex(params, run, entry);
    }
  }
}

}  // namespace tsr::converting

TSR_KERNEL(convert, tsr::kUtilityThreads, tsr::kCopyBlocks)(TSR_ARGUMENT(tsr::CopyParams) params) {
  tsr::begin_kernel();
  tsr::converting::convert(params);
}
