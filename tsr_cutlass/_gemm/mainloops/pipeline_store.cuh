// Stores the accumulators of pipeline_sm90.cuh, as alpha*P + beta*C or as split-K partial sums.
#pragma once

#include "pipeline_sm90.cuh"

namespace tsr::pipeline {

// A thread has two adjacent rows, and in them `Adjacent` columns of every group of four times that.
template <int Adjacent>
TSR_DEVICE constexpr int sum_at(int row, int group, int column) {
  return 2 * Adjacent * group + column / 2 * 4 + 2 * row + column % 2;
}

// Calls act(run, inside, place) for the longest runs of the thread's entries that `x` holds
// aligned. `place(j)` is the number of the sum that belongs at j of the run.
template <int Sums, int Adjacent, class T, class Act>
TSR_DEVICE void for_each_run(Product const& params, Matrix const& x, int64_t offset, Tile at,
                             Act act) {
  int const t = opaque(threadIdx.x), own_row = t / 4 * 2, own_column = t % 4 * Adjacent;
  int const rows = params.m - at.row - own_row, columns = params.n - at.column - own_column;
  int64_t const down = x.row_stride, across = x.column_stride;
  T* const corner = static_cast<T*>(x.data) + offset;
  T* const first = corner + own_row * down + own_column * across;
  bool const aligned = reinterpret_cast<uintptr_t>(corner) % 16 == 0;
  constexpr int kGroup = 4 * Adjacent;
  if (aligned && across == 1 && (down | params.n) % Adjacent == 0) {
#pragma unroll
    for (int i = 0; i < Sums / Adjacent; ++i) {
      int const row = i % 2, column = i / 2 * kGroup;
      act(reinterpret_cast<Packed<T, Adjacent>*>(first + row * down + column),
          row < rows && column < columns, [&](int j) { return sum_at<Adjacent>(row, i / 2, j); });
    }
  } else if (aligned && down == 1 && (across | params.m) % 2 == 0) {
#pragma unroll
    for (int i = 0; i < Sums / 2; ++i) {
      int const group = i / Adjacent, column = group * kGroup + i % Adjacent;
      act(reinterpret_cast<Packed<T, 2>*>(first + column * across), rows > 0 && column < columns,
          [&](int j) { return sum_at<Adjacent>(j, group, i % Adjacent); });
    }
  } else {
#pragma unroll
    for (int i = 0; i < Sums; ++i) {
      int const row = i % 2, group = i / 2 / Adjacent, column = group * kGroup + i / 2 % Adjacent;
      act(reinterpret_cast<Packed<T, 1>*>(first + row * down + column * across),
          row < rows && column < columns,
          [&](int) { return sum_at<Adjacent>(row, group, i / 2 % Adjacent); });
    }
  }
}

template <int Sums, int Adjacent, class T, class Value>
TSR_DEVICE void write_all(PipelineParams const& params, Item const& item, Value value) {
  auto write = [&](auto* to, bool inside, auto place) {
    std::remove_reference_t<decltype(*to)> run;
#pragma unroll
    for (int j = 0; j < run.kLength; ++j) run.values[j] = value(place(j));
    if (inside) *to = run;
  };
  for_each_run<Sums, Adjacent, T>(params, params.to, item.to, item.at, write);
}

// Sum i is multiplied by factor(i), which includes alpha. The sums become the result.
template <int Adjacent, int Sums, class Factor>
TSR_DEVICE void store_result(PipelineParams const& params, Item const& item, float (&sums)[Sums],
                             Factor factor) {
  if (params.c.data) {
    float const beta = params.beta;
    auto add = [&](auto* c, bool inside, auto place) {
      std::remove_reference_t<decltype(*c)> run = {};
      if (inside) run = *c;
#pragma unroll
      for (int j = 0; j < run.kLength; ++j)
        sums[place(j)] = fmaf(factor(place(j)), sums[place(j)], beta * run.values[j]);
    };
    for_each_run<Sums, Adjacent, float>(params, params.c, item.c, item.at, add);
  } else {
#pragma unroll
    for (int i = 0; i < Sums; ++i) sums[i] *= factor(i);
  }
  write_all<Sums, Adjacent, float>(params, item, [&](int i) { return sums[i]; });
}

// Stores the result, or with split-K the partial sums, whose factors must then leave out alpha.
template <int Adjacent, int Sums, class Factor>
TSR_DEVICE void store(PipelineParams const& params, Item const& item, float (&sums)[Sums],
                      Factor factor) {
  if (params.slices == 1) return store_result<Adjacent>(params, item, sums, factor);
  write_all<Sums, Adjacent, double>(params, item,
                                    [&](int i) { return double(sums[i]) * factor(i); });
}

}  // namespace tsr::pipeline
