// Copies the lower triangle of a symmetric result over its upper one.
#pragma once

#include "common.cuh"

namespace tsr {

// `T` has the size of a real element. The grid's y is the part of a complex one.
template <class T>
TSR_DEVICE void mirror(MirrorParams const& params, void* memory) {
  constexpr int kSide = kMirrorSide, kLines = kUtilityThreads / kSide;
  auto& square = *static_cast<T(*)[kSide][kSide + 1]>(memory);
  int const squares = blocks_of(params.side, kSide), across = threadIdx.x % kSide;
  for (int64_t item = blockIdx.x; item < int64_t(params.batch.size) * squares * squares;
       item += gridDim.x) {
    int const row = item / squares % squares * kSide, column = item % squares * kSide;
    if (column > row) continue;
    T* const matrix =
        address<T>(params.out, params.batch, item / squares / squares, 0, 0) + blockIdx.y;
    auto at = [&](int i, int j) {
      return matrix + i * params.out.row_stride + j * params.out.column_stride;
    };
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kSide / kLines; ++n) {
      int const down = n * kLines + threadIdx.x / kSide;
      if (column + across < row + down && row + down < params.side)
        square[down][across] = *at(row + down, column + across);
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kSide / kLines; ++n) {
      int const down = n * kLines + threadIdx.x / kSide;
      if (column + down < row + across && row + across < params.side)
        *at(column + down, row + across) = square[across][down];
    }
  }
}

}  // namespace tsr

TSR_KERNEL(mirror, tsr::kUtilityThreads, 4)(TSR_ARGUMENT(tsr::MirrorParams) params) {
  __shared__ uint64_t memory[tsr::kMirrorSide][tsr::kMirrorSide + 1];
  tsr::begin_kernel();
  if (params.bytes == 2) return tsr::mirror<uint16_t>(params, memory);
  params.bytes == 4 ? tsr::mirror<uint32_t>(params, memory) : tsr::mirror<uint64_t>(params, memory);
}
