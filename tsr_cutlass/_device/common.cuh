// Launch order, addressing, barriers and warp reductions, for every kernel.
#pragma once

#include "abi.cuh"  // the structs and constants of arguments.py, and those of the kernel's own file

#define TSR_DEVICE __device__ __forceinline__
#define TSR_KERNEL(name, ...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name
#define TSR_ARGUMENT(Type) Type const __grid_constant__

namespace tsr {

constexpr unsigned kWholeWarp = ~0u;

// With programmatic dependent launch (PDL), a kernel may start while the previous one still runs.
// Every kernel must call this even if it has no work, or its end would not imply the end of all
// earlier kernels.
TSR_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

TSR_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

TSR_DEVICE void begin_kernel() {
  pdl_launch_dependents();
  pdl_wait();
}

// Returns x, but hides that from the compiler. What is computed from the result is then recomputed
// at each use, instead of being hoisted out of a loop and held in registers.
TSR_DEVICE int opaque(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// threadIdx.x, read again at each call so that it holds no register in between.
TSR_DEVICE unsigned own_thread() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

TSR_DEVICE int own_lane() { return own_thread() % 32; }

// Lane 0's value. The compiler then knows that the lanes agree, and uses uniform registers.
TSR_DEVICE int warp_uniform(int x) { return __shfl_sync(kWholeWarp, x, 0); }

template <class T>
TSR_DEVICE T shuffle_xor(T x, int lanes) {
  return __shfl_xor_sync(kWholeWarp, x, lanes);
}

// Named barriers, for `Threads` of the block's threads.
template <int Threads>
TSR_DEVICE void barrier_sync(int barrier = 1) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

template <int Threads>
TSR_DEVICE void barrier_arrive(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

TSR_DEVICE unsigned shared_address(void const* p) { return __cvta_generic_to_shared(p); }

// Neighbouring values, which are read or written 16 bytes at a time, or all at once.
template <class T, int Length>
struct alignas(sizeof(T) * Length < 16 ? sizeof(T) * Length : 16) Packed {
  static constexpr int kLength = Length;
  T values[Length];
};

// A call's first kernel clears the counters of all its stages.
TSR_DEVICE void clear_flags(Flags const& flags, int block = blockIdx.x, int blocks = gridDim.x) {
#pragma unroll 1
  for (int64_t i = int64_t(block) * blockDim.x + threadIdx.x; i < flags.length;
       i += int64_t(blocks) * blockDim.x) {
    flags.words[i] = 0;
  }
}

TSR_DEVICE int blocks_of(int size, int block) { return (size + block - 1) / block; }

// The dot product of a batch position's coordinates with `strides`.
template <class T>
TSR_DEVICE T batch_offset(Batch const& batch, int position, T const (&strides)[kMaxBatchRank]) {
  T offset = 0;
#pragma unroll 1
  for (int d = 0; d < batch.rank; position /= batch.shape[d++]) {
    offset += position % batch.shape[d] * strides[d];
  }
  return offset;
}

TSR_DEVICE int64_t offset_of(Matrix const& x, Batch const& batch, int position, int row,
                             int column) {
  return batch_offset(batch, position, x.batch_strides) + row * x.row_stride +
         column * x.column_stride;
}

template <class T>
TSR_DEVICE T* address(Matrix const& x, Batch const& batch, int position, int row, int column) {
  return static_cast<T*>(x.data) + offset_of(x, batch, position, row, column);
}

// Whether K is an operand's contiguous axis. If not, the operand lies "across K".
TSR_DEVICE bool is_along_k(Matrix const& x) { return x.column_stride == 1; }

TSR_DEVICE int64_t pitch_of(Matrix const& x) {
  return is_along_k(x) ? x.row_stride : x.column_stride;
}

struct Tile {
  int batch, row, column;
};

TSR_DEVICE Tile tile_at(int index, int rows, int columns) {
  return {index / columns / rows, index / columns % rows, index % columns};
}

// Maps a linear index to a tile, in an order that suits L2. It walks down bands of `band` rows, so
// tiles that run together share operands. Every other band runs backwards, so it starts with
// columns that are still cached.
TSR_DEVICE Tile rasterize(int work_id, int rows, int columns, int band) {
  int const within = work_id % (rows * columns), number = within / (band * columns);
  int const rest = within - number * band * columns, height = min(band, rows - number * band);
  int const column = rest / height;
  return {work_id / (rows * columns), number * band + rest % height,
          number % 2 ? columns - 1 - column : column};
}

// Unlike fmax, these keep a NaN.
TSR_DEVICE float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

TSR_DEVICE double maximum(double x, double y) { return x > y || x != x ? x : y; }

// Kahan summation: adds `part` to `total`, and leaves the rounding error in `part`. The next
// product accumulates on top of that error, so the compensation needs no extra registers.
template <class T>
TSR_DEVICE void promote(T& total, T& part) {
  T const sum = total + part;
  part -= sum - total;
  total = sum;
}

// The sum over the lanes whose numbers differ only in the bits from `First` up to below `End`.
template <int First, int End>
TSR_DEVICE float sum_over_lanes(float x) {
#pragma unroll
  for (int lanes = First; lanes < End; lanes *= 2) x += shuffle_xor(x, lanes);
  return x;
}

template <class T>
TSR_DEVICE T warp_sum(T x) {
#pragma unroll
  for (int lanes = 16; lanes > 0; lanes /= 2) x += shuffle_xor(x, lanes);
  return x;
}

// These two need x >= 0, whose bits order as integers do.
TSR_DEVICE float warp_max(float x) {
  return __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(x)));
}

TSR_DEVICE float warp_min(float x) {
  return __uint_as_float(__reduce_min_sync(kWholeWarp, __float_as_uint(x)));
}

}  // namespace tsr
