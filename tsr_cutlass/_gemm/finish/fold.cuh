// The final reduction of an epilogue's extra output: merges its strips' partial results, in a fixed
// order.
#pragma once

#include "reductions.cuh"

namespace tsr::folding {

using reductions::Indexed;
using Alone = reductions::Team<1>;

// Long chains are merged in FP64.
TSR_DEVICE double widened(double x) { return x; }

template <class T>
TSR_DEVICE Indexed<double> widened(Indexed<T> x) {
  return {x.value, x.index};
}

template <class Reduction, class T>
TSR_DEVICE typename Reduction::template Partial<T> neutral() {
  if constexpr (reductions::kIsIndexed<Reduction>) {
    return {Reduction::kNeutral, INT_MAX};
  } else {
    return Reduction::kNeutral;
  }
}

// Every `apart`-th partial result from `first` on, of those that make up result `i`.
template <class Reduction, class T>
TSR_DEVICE auto fold_share(Fold const& job, int64_t i, int first, int apart) {
  using Partial = typename Reduction::template Partial<T>;
  int const top = i / job.across % job.down * job.block_rows;
  int const left = i % job.across * job.block_columns;
  int const rows = min(job.block_rows, job.rows - top);
  int const columns = min(job.block_columns, job.columns - left);
  Partial const* const corner = static_cast<Partial const*>(job.partials) +
                                (i / job.across / job.down * job.rows + top) * job.columns + left;
  auto total = neutral<Reduction, double>();
  for (int column = 0; column < columns; ++column) {
    for (int start = first; start < rows; start += kFoldRun * apart) {
      Partial run[kFoldRun];
#pragma unroll
      for (int j = 0; j < kFoldRun; ++j) {
        int64_t const row = start + j * apart;
        run[j] = row < rows ? corner[row * job.columns + column] : neutral<Reduction, T>();
      }
      total = Reduction::merge(total, widened(Reduction::of(run, Alone())));
    }
  }
  return total;
}

// A block takes a run of results, and its threads share out the partial results of each.
template <class Reduction, class T>
TSR_DEVICE void fold(Fold const& job, void* scratch) {
  auto* const totals = static_cast<typename Reduction::template Partial<double>*>(scratch);
  int const t = threadIdx.x, width = kFoldThreads >> job.log_shares;
  for (int64_t start = int64_t(blockIdx.x) * width; start < job.result_count;
       start += int64_t(gridDim.x) * width) {
    int64_t const i = start + t % width;
    auto total = neutral<Reduction, double>();
    if (i < job.result_count)
      total = fold_share<Reduction, T>(job, i, t / width, 1 << job.log_shares);
    for (int half = kFoldThreads / 2; half >= width; half /= 2) {
      if (t >= half && t < 2 * half) totals[t] = total;
      __syncthreads();
      if (t < half) total = Reduction::merge(total, totals[t + half]);
    }
    __syncthreads();
    if (t >= width || i >= job.result_count) continue;
    if constexpr (reductions::kIsIndexed<Reduction>) {
      static_cast<int64_t*>(job.results)[i] = total.index;
    } else {
      static_cast<T*>(job.results)[i] = T(total);
    }
  }
}

template <class Reduction>
TSR_DEVICE void fold(Fold const& job) {
  __shared__ Indexed<double> scratch[kFoldThreads];
  begin_kernel();
  job.wide ? fold<Reduction, double>(job, scratch) : fold<Reduction, float>(job, scratch);
}

}  // namespace tsr::folding
