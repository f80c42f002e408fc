// Adds up the slices of K that an engine wrote, in FP64 and in a fixed order.
#pragma once

#include "common.cuh"

namespace tsr {

template <class T>
TSR_DEVICE void gather(GatherJob const& call) {
  int const i = blockIdx.x * kGatherThreads + threadIdx.x;
  if (i >= call.entries) return;
  Tile const at = tile_at(i, call.m, call.n);
  if (is_mirrored(call, at.row / kTile, at.column / kTile)) return;
  double const* from = static_cast<double const*>(call.parts.data) + i;
  double total = 0;
#pragma unroll 16
  for (int slice = 0; slice < call.slices; ++slice) total += from[int64_t(slice) * call.entries];
  total *= call.alpha;
  if (call.c.data)
    total += call.beta * *address<T>(call.c, call.batch, at.batch, at.row, at.column);
  *address<T>(call.raw, call.batch, at.batch, at.row, at.column) = T(total);
}

}  // namespace tsr

TSR_KERNEL(gather, tsr::kGatherThreads)(TSR_ARGUMENT(tsr::GatherJob) call) {
  tsr::begin_kernel();
  call.raw.dtype == tsr::kFloat64 ? tsr::gather<double>(call) : tsr::gather<float>(call);
}
