// For the engines that read the operands in place and run no epilogue. They write the "raw" result,
// alpha*P + beta*C where P = A*B, and finish.cuh applies any epilogue afterwards.
#pragma once

#include "cp_async.cuh"
#include "gemm.cuh"

namespace tsr {

// One slice of split-K. The split-K reduction sums the slices, and only then applies alpha and C.
struct Slice {
  int number, begin, end;

  TSR_DEVICE Slice(RawParams const& params, int number)
      : number(number),
        begin(number * params.slice_depth),
        end(begin + min(params.slice_depth, params.k - begin)) {}
};

// One tile over one slice of K. Looking it up anew each time frees its registers.
struct ListedItem {
  Tile at;
  Slice slice;

  TSR_DEVICE ListedItem(RawParams const& params, int number)
      : at(tile_at(params, params.list, number % length_of(params, params.list))),
        slice(params, number / length_of(params, params.list)) {
    at.row *= kTile, at.column *= kTile;
  }
};

TSR_DEVICE int blocks_in_tile(int height, int width) {
  return (height < kTile ? 2 : 1) * max(kTile / width, 1);
}

// How many blocks of that size cover the result, or the listed tiles.
template <bool Listed = true>
TSR_DEVICE int count_blocks(RawParams const& params, int height, int width) {
  return Listed && params.list.length
             ? *params.list.length * blocks_in_tile(height, width)
             : params.batch.size * blocks_of(params.m, height) * blocks_of(params.n, width);
}

// Its row and column count blocks.
template <bool Listed = true>
TSR_DEVICE Tile block_at(RawParams const& params, int number, int height, int width) {
  if (!Listed || !params.list.indices)
    return rasterize(number, blocks_of(params.m, height), blocks_of(params.n, width), kListBand);
  int const down = height < kTile ? 2 : 1, across = max(kTile / width, 1);
  int const within = number % (down * across);
  Tile const at = tile_at(params, params.list.indices[number / (down * across)]);
  return {at.batch, at.row * down + within / across, at.column * across + within % across};
}

// Writes one block of the result, or of a slice. `Stored` is the type of `to`, and of C.
template <class Stored>
struct RawWriter {
  RawParams const& params;
  Stored* raw;
  Stored const* c;
  int rows, columns;

  TSR_DEVICE RawWriter(RawParams const& params, int batch, int row, int column, Slice slice)
      : params(params),
        raw(address<Stored>(params.to, params.batch, batch, row, column) +
            slice.number * params.slice_stride),
        c(params.c.data && params.slices == 1
              ? address<Stored>(params.c, params.batch, batch, row, column)
              : nullptr),
        rows(params.m - row),
        columns(params.n - column) {}

  // `N` sums from one row, starting at `column` of the block.
  template <class Sum, int N>
  TSR_DEVICE void write(int row, int column, Sum const (&sums)[N]) const {
    if (row >= rows) return;
    struct alignas(sizeof(Stored) * N) Run {
      Stored values[N];
    } run;
#pragma unroll
    for (int j = 0; j < N; ++j)
      run.values[j] = Sum(params.slices == 1 ? params.alpha : 1) * sums[j];
    if (c) {
      Stored const* from = c + row * params.c.row_stride + column * params.c.column_stride;
#pragma unroll
      for (int j = 0; j < N; ++j) {
        if (column + j >= columns) continue;
        run.values[j] =
            fma(Sum(params.alpha), sums[j], Sum(params.beta) * from[j * params.c.column_stride]);
      }
    }
    Stored* to = raw + row * params.to.row_stride + column * params.to.column_stride;
    bool const aligned = reinterpret_cast<uintptr_t>(to) % sizeof(Run) == 0;
    if (aligned && params.to.column_stride == 1 && column + N <= columns) {
      *reinterpret_cast<Run*>(to) = run;
      return;
    }
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (column + j < columns) to[j * params.to.column_stride] = run.values[j];
    }
  }
};

// Calls write(writer). Split-K partial sums are stored in FP64, since they may yet cancel, or be
// subnormal.
template <class Write>
TSR_DEVICE void write_block(RawParams const& params, Tile at, Slice slice, Write write) {
  if (params.to.dtype == kFloat64) {
    write(RawWriter<double>(params, at.batch, at.row, at.column, slice));
  } else {
    write(RawWriter<float>(params, at.batch, at.row, at.column, slice));
  }
}

// Carries Rows x Depth of an operand into shared memory through registers, so that the next load
// overlaps the arithmetic. A thread moves runs of 16 bytes along the source's contiguous axis.
template <class T, int Rows, int Depth, int Threads>
struct Loader {
  static constexpr int kRun = 16 / sizeof(T), kRuns = Rows * Depth / kRun / Threads;
  static constexpr int kPitch = Rows + 4;
  static_assert(kRuns * kRun * Threads == Rows * Depth, "every thread moves whole runs");
  using Run = Packed<T, kRun>;

  Run runs[kRuns];
  T const* next;
  int64_t jump, advance;  // between a thread's runs, and between steps
  int row, k, rows_left;
  bool along_k, aligned;

  // The host copies an operand unless one of its strides is 1.
  TSR_DEVICE Loader(RawParams const& params, Matrix const& x, int batch, int first_row, int rows,
                    int first_k) {
    int const t = opaque(threadIdx.x);
    along_k = is_along_k(x);
    row = along_k ? t / (Depth / kRun) : t % (Rows / kRun) * kRun;
    k = along_k ? t % (Depth / kRun) * kRun : t / (Rows / kRun);
    next = address<T const>(x, params.batch, batch, first_row + row, first_k + k);
    int64_t const pitch = along_k ? x.row_stride : x.column_stride;
    jump = pitch * (along_k ? kRowsApart : kDepthApart), advance = Depth * x.column_stride;
    rows_left = rows - first_row - row;
    aligned = reinterpret_cast<uintptr_t>(next) % 16 == 0 && pitch % kRun == 0;
  }

  // Entries outside the matrix or past `depth_left` read as zero.
  TSR_DEVICE void load(int depth_left) {
    int const length = along_k ? depth_left - k : rows_left;
    int const lines = along_k ? rows_left : depth_left - k,
              apart = along_k ? kRowsApart : kDepthApart;
    if (aligned && length >= kRun) {
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        runs[i] = i * apart < lines ? *reinterpret_cast<Run const*>(next + i * jump) : Run{};
      }
    } else {
#pragma unroll
      for (int n = 0; n < kRuns * kRun; ++n) {
        int const i = n / kRun, j = n % kRun;
        runs[i].values[j] = i * apart < lines && j < length ? next[i * jump + j] : 0;
      }
    }
    next += advance;
  }

  TSR_DEVICE void store(T (&shared)[Depth][kPitch]) const {
    if (along_k) {
#pragma unroll
      for (int n = 0; n < kRuns * kRun; ++n) {
        shared[k + n % kRun][row + n / kRun * kRowsApart] = runs[n / kRun].values[n % kRun];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRuns; ++i)
        *reinterpret_cast<Run*>(&shared[k + i * kDepthApart][row]) = runs[i];
    }
  }

 private:
  static constexpr int kRowsApart = Threads / (Depth / kRun), kDepthApart = Threads / (Rows / kRun);
};

template <class T, int M, int N, int Depth>
struct alignas(16) Staged {
  T a[Depth][M + 4], b[Depth][N + 4];
};

template <class Sum, int Rows, int Columns>
TSR_DEVICE void promote_all(Sum (&totals)[Rows][Columns], Sum (&sums)[Rows][Columns]) {
#pragma unroll
  for (int n = 0; n < Rows * Columns; ++n) {
    Sum& part = sums[n / Columns][n % Columns];
    promote(totals[n / Columns][n % Columns], part);
    if (!isfinite(part)) part = 0;  // the total holds the inf or NaN
  }
}

// Walks one block's slice of K. `multiply(a, b, sums)` adds one step from shared memory. The sums
// are promoted after every `Chain` of K, since a long chain of equal terms would round the same way
// each time.
template <int Threads, int Chain, class T, int M, int N, int Depth, class Sum, int Rows,
          int Columns, class Multiply>
TSR_DEVICE void walk(RawParams const& params, Staged<T, M, N, Depth>& shared, Tile at, Slice slice,
                     Sum (&totals)[Rows][Columns], Multiply multiply) {
  Loader<T, M, Depth, Threads> from_a(params, params.a, at.batch, at.row, params.m, slice.begin);
  Loader<T, N, Depth, Threads> from_b(params, params.b, at.batch, at.column, params.n, slice.begin);
  int left = slice.end - slice.begin;
  from_a.load(left), from_b.load(left);
  Sum sums[Rows][Columns] = {};
  while (left > 0) {
    for (int done = 0; done < Chain && left > 0; done += Depth) {
      barrier_sync<Threads>();
      from_a.store(shared.a), from_b.store(shared.b);
      barrier_sync<Threads>();
      if ((left -= Depth) > 0) from_a.load(left), from_b.load(left);
      multiply(shared.a, shared.b, sums);
    }
    promote_all(totals, sums);
  }
}

}  // namespace tsr
