// The final reduction of an epilogue's extra output: merges its strips' partial results, in a fixed
// order.
#pragma once

#include "reductions.cuh"

namespace tsr::final_reduction {

using reductions::Indexed;
using Alone = reductions::LaneGroup<1>;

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
TSR_DEVICE auto reduce_share(FinalReductionParams const& params, int64_t i, int first, int apart) {
  using Partial = typename Reduction::template Partial<T>;
  int const top = i / params.across % params.down * params.block_rows;
  int const left = i % params.across * params.block_columns;
  int const rows = min(params.block_rows, params.rows - top);
  int const columns = min(params.block_columns, params.columns - left);
  Partial const* const corner =
      static_cast<Partial const*>(params.partials) +
      (i / params.across / params.down * params.rows + top) * params.columns + left;
  auto total = neutral<Reduction, double>();
  for (int column = 0; column < columns; ++column) {
    for (int start = first; start < rows; start += kReduceRun * apart) {
      Partial run[kReduceRun];
#pragma unroll
      for (int j = 0; j < kReduceRun; ++j) {
        int64_t const row = start + j * apart;
        run[j] = row < rows ? corner[row * params.columns + column] : neutral<Reduction, T>();
      }
      total = Reduction::merge(total, widened(Reduction::of(run, Alone())));
    }
  }
  return total;
}

// A block takes a run of results, and its threads share out the partial results of each.
template <class Reduction, class T>
TSR_DEVICE void reduce(FinalReductionParams const& params, void* scratch) {
  auto* const totals = static_cast<typename Reduction::template Partial<double>*>(scratch);
  int const t = threadIdx.x, width = kReduceThreads >> params.log_shares;
  for (int64_t start = int64_t(blockIdx.x) * width; start < params.result_count;
       start += int64_t(gridDim.x) * width) {
    int64_t const i = start + t % width;
    auto total = neutral<Reduction, double>();
    if (i < params.result_count)
      total = reduce_share<Reduction, T>(params, i, t / width, 1 << params.log_shares);
    for (int half = kReduceThreads / 2; half >= width; half /= 2) {
      if (t >= half && t < 2 * half) totals[t] = total;
      __syncthreads();
      if (t < half) total = Reduction::merge(total, totals[t + half]);
    }
    __syncthreads();
    if (t >= width || i >= params.result_count) continue;
    if constexpr (reductions::kIsIndexed<Reduction>) {
      static_cast<int64_t*>(params.results)[i] = total.index;
    } else {
      static_cast<T*>(params.results)[i] = T(total);
    }
  }
}

template <class Reduction>
TSR_DEVICE void reduce(FinalReductionParams const& params) {
  __shared__ Indexed<double> scratch[kReduceThreads];
  begin_kernel();
  params.wide ? reduce<Reduction, double>(params, scratch)
              : reduce<Reduction, float>(params, scratch);
}

}  // namespace tsr::final_reduction
