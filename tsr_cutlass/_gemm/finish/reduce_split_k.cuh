// The split-K reduction: adds the partial sums that an engine wrote, in FP64 and in a fixed order.
#pragma once

#include "gemm.cuh"

namespace tsr {

// Every `apart`-th slice from `first` on. Pairwise and then compensated, so that any number of
// slices loses only a few last bits.
TSR_DEVICE double sum_of_slices(SplitKReductionParams const& params, int entry, int first,
                                int apart) {
  double const* const from = static_cast<double const*>(params.parts.data) + entry;
  double total = 0, rest = 0;
  for (; first < params.slices; first += kReduceRun * apart) {
    double run[kReduceRun];
#pragma unroll
    for (int i = 0; i < kReduceRun; ++i) {
      int const slice = first + i * apart;
      run[i] = slice < params.slices ? from[int64_t(slice) * params.entries] : 0;
    }
#pragma unroll
    for (int half = kReduceRun / 2; half > 0; half /= 2) {
#pragma unroll
      for (int i = 0; i < half; ++i) run[i] += run[i + half];
    }
    rest += run[0];
    promote(total, rest);
    if (!isfinite(rest)) rest = 0;  // the total holds the inf or NaN
  }
  return total;
}

// A block takes a run of entries, and its threads share out the slices of each. Returns false if no
// run has any work.
template <class T>
TSR_DEVICE bool reduce_run(SplitKReductionParams const& params, int run,
                           double (&sums)[kReduceThreads]) {
  int const t = threadIdx.x, width = 1 << params.log_width;
  int const entry = run * width + (t & (width - 1));
  Tile const at = tile_at(entry, params.m, params.n);
  Tile const tile = {at.batch, at.row / kTile, at.column / kTile};
  bool wanted = entry < params.entries && !is_mirrored(params, tile.row, tile.column);
  T* const to = address<T>(params.raw, params.batch, at.batch, at.row, at.column);
  begin_kernel();
  if (Flagged const& flagged = params.flagged; flagged.engines) {
    if (!*flagged.length) return false;
    wanted = wanted && flagged.engines[index_of(params, tile)] == flagged.engine;
  }
  double total = 0;
  if (wanted)
    total = sum_of_slices(params, entry, t >> params.log_width, kReduceThreads >> params.log_width);
  for (int half = kReduceThreads / 2; half >= width; half /= 2) {
    if (t >= half && t < 2 * half) sums[t] = total;
    __syncthreads();
    if (t < half) total += sums[t + half];
  }
  if (!wanted || t >= width) return true;
  total *= params.alpha;
  if (params.c.data)
    total += params.beta * *address<T>(params.c, params.batch, at.batch, at.row, at.column);
  *to = T(total);
  return true;
}

template <class T>
TSR_DEVICE void reduce_split_k(SplitKReductionParams const& params,
                               double (&sums)[kReduceThreads]) {
  for (int run = blockIdx.x; reduce_run<T>(params, run, sums); __syncthreads()) {
    if ((run += gridDim.x) > (params.entries - 1) >> params.log_width) return;
  }
}

}  // namespace tsr

TSR_KERNEL(reduce_split_k, tsr::kReduceThreads)(TSR_ARGUMENT(tsr::SplitKReductionParams) params) {
  __shared__ double sums[tsr::kReduceThreads];
  params.raw.dtype == tsr::kFloat64 ? tsr::reduce_split_k<double>(params, sums)
                                    : tsr::reduce_split_k<float>(params, sums);
}
