// The split-K reduction: adds the partial sums that an engine wrote, in FP64 and in a fixed order.
#pragma once

#include "gemm.cuh"

namespace tsr {

// Every `apart`-th slice from `first` on. Pairwise and then compensated, so that any number of
// slices loses only a few last bits.
TSR_DEVICE double sum_of_slices(GatherJob const& job, int entry, int first, int apart) {
  double const* const from = static_cast<double const*>(job.parts.data) + entry;
  double total = 0, rest = 0;
  for (; first < job.slices; first += kGatherRun * apart) {
    double run[kGatherRun];
#pragma unroll
    for (int i = 0; i < kGatherRun; ++i) {
      int const slice = first + i * apart;
      run[i] = slice < job.slices ? from[int64_t(slice) * job.entries] : 0;
    }
#pragma unroll
    for (int half = kGatherRun / 2; half > 0; half /= 2) {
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
TSR_DEVICE bool gather_run(GatherJob const& job, int run, double (&sums)[kGatherThreads]) {
  int const t = threadIdx.x, width = 1 << job.log_width;
  int const entry = run * width + (t & (width - 1));
  Tile const at = tile_at(entry, job.m, job.n);
  Tile const tile = {at.batch, at.row / kTile, at.column / kTile};
  bool wanted = entry < job.entries && !is_mirrored(job, tile.row, tile.column);
  T* const to = address<T>(job.raw, job.batch, at.batch, at.row, at.column);
  begin_kernel();
  if (Flagged const& flagged = job.flagged; flagged.engines) {
    if (!*flagged.length) return false;
    wanted = wanted && flagged.engines[index_of(job, tile)] == flagged.engine;
  }
  double total = 0;
  if (wanted)
    total = sum_of_slices(job, entry, t >> job.log_width, kGatherThreads >> job.log_width);
  for (int half = kGatherThreads / 2; half >= width; half /= 2) {
    if (t >= half && t < 2 * half) sums[t] = total;
    __syncthreads();
    if (t < half) total += sums[t + half];
  }
  if (!wanted || t >= width) return true;
  total *= job.alpha;
  if (job.c.data) total += job.beta * *address<T>(job.c, job.batch, at.batch, at.row, at.column);
  *to = T(total);
  return true;
}

template <class T>
TSR_DEVICE void gather(GatherJob const& job, double (&sums)[kGatherThreads]) {
  for (int run = blockIdx.x; gather_run<T>(job, run, sums); __syncthreads()) {
    if ((run += gridDim.x) > (job.entries - 1) >> job.log_width) return;
  }
}

}  // namespace tsr

TSR_KERNEL(gather, tsr::kGatherThreads)(TSR_ARGUMENT(tsr::GatherJob) job) {
  __shared__ double sums[tsr::kGatherThreads];
  job.raw.dtype == tsr::kFloat64 ? tsr::gather<double>(job, sums) : tsr::gather<float>(job, sums);
}
