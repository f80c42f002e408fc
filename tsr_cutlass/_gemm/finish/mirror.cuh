// Copies the lower triangle of a symmetric result over its upper one.
#pragma once

#include "common.cuh"

namespace tsr {

// `T` has the size of a real element. The grid's y is the part of a complex one.
template <class T>
TSR_DEVICE void mirror(MirrorJob const& job, void* memory) {
  constexpr int kSide = kMirrorSide, kLines = kUtilityThreads / kSide;
  auto& square = *static_cast<T(*)[kSide][kSide + 1]>(memory);
  int const squares = blocks_of(job.side, kSide), across = threadIdx.x % kSide;
  for (int64_t item = blockIdx.x; item < int64_t(job.batch.size) * squares * squares;
       item += gridDim.x) {
    int const row = item / squares % squares * kSide, column = item % squares * kSide;
    if (column > row) continue;
    T* const matrix = address<T>(job.out, job.batch, item / squares / squares, 0, 0) + blockIdx.y;
    auto at = [&](int i, int j) {
      return matrix + i * job.out.row_stride + j * job.out.column_stride;
    };
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kSide / kLines; ++n) {
      int const down = n * kLines + threadIdx.x / kSide;
      if (column + across < row + down && row + down < job.side)
        square[down][across] = *at(row + down, column + across);
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kSide / kLines; ++n) {
      int const down = n * kLines + threadIdx.x / kSide;
      if (column + down < row + across && row + across < job.side)
        *at(column + down, row + across) = square[across][down];
    }
  }
}

}  // namespace tsr

TSR_KERNEL(mirror, tsr::kUtilityThreads, 4)(TSR_ARGUMENT(tsr::MirrorJob) job) {
  __shared__ uint64_t memory[tsr::kMirrorSide][tsr::kMirrorSide + 1];
  tsr::begin_kernel();
  if (job.bytes == 2) return tsr::mirror<uint16_t>(job, memory);
  job.bytes == 4 ? tsr::mirror<uint32_t>(job, memory) : tsr::mirror<uint64_t>(job, memory);
}
