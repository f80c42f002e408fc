// Addressing and ordering, shared by every kernel.
#pragma once

#include "abi.cuh"  // the structs and constants of arguments.py, and those of the kernel's own file

#define TSR_DEVICE __device__ __forceinline__
#define TSR_KERNEL(name, ...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name
#define TSR_ARGUMENT(Type) Type const __grid_constant__

namespace tsr {

constexpr unsigned kWholeWarp = ~0u;

// From Hopper on, a kernel may start while the one before it still runs. Every kernel must await
// its predecessor, even if it has no work, so that its own end implies the end of all earlier ones.
TSR_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

TSR_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

TSR_DEVICE void begin_kernel() {
  admit_next_kernel();
  await_previous_kernel();
}

// The same value, but what is computed from it is not hoisted out of a loop, to be kept in
// registers.
TSR_DEVICE int afresh(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// A barrier for `Threads` of the block's threads.
template <int Threads>
TSR_DEVICE void synchronize(int barrier = 1) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

// Closes a group of cp.async copies.
TSR_DEVICE void commit_fetches() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until at most `Pending` of this thread's commits are still under way.
template <int Pending>
TSR_DEVICE void await_fetches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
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

// Which of an operand's distinct matrices a batch position uses.
TSR_DEVICE int matrix_of(Product const& call, Panels const& x, int position) {
  return batch_offset(call.batch, position, x.index_strides);
}

// A panel's number among all of the operand's panels.
TSR_DEVICE int panel_of(Product const& call, Panels const& x, int position, int panel) {
  return matrix_of(call, x, position) * x.panels + panel;
}

struct Tile {
  int batch, row, column;
};

TSR_DEVICE Tile tile_at(int index, int rows, int columns) {
  return {index / columns / rows, index / columns % rows, index % columns};
}

TSR_DEVICE Tile tile_at(Product const& call, int index) {
  return tile_at(index, call.tiles_down, call.tiles_across);
}

TSR_DEVICE int index_of(Product const& call, Tile tile) {
  return (tile.batch * call.tiles_down + tile.row) * call.tiles_across + tile.column;
}

// The order that suits L2: down bands of `band` rows, so that tiles which run together share
// panels, and back along the next band, whose first columns are then still cached.
TSR_DEVICE Tile rasterize(int turn, int rows, int columns, int band) {
  int const within = turn % (rows * columns), number = within / (band * columns);
  int const rest = within - number * band * columns, height = min(band, rows - number * band);
  int const column = rest / height;
  return {turn / (rows * columns), number * band + rest % height,
          number % 2 ? columns - 1 - column : column};
}

TSR_DEVICE bool is_mirrored(Product const& call, int tile_row, int tile_column) {
  return call.halved && tile_column > tile_row;
}

TSR_DEVICE int length_of(Product const& call, TileList const& list) {
  return list.length ? *list.length : call.tiles;
}

TSR_DEVICE Tile tile_at(Product const& call, TileList const& list, int turn) {
  return list.indices ? tile_at(call, list.indices[turn])
                      : rasterize(turn, call.tiles_down, call.tiles_across, kListBand);
}

// How many of `size` rows or columns lie in that panel.
TSR_DEVICE int extent(int size, int panel) { return min(kTile, size - panel * kTile); }

// Unlike fmax, these keep a NaN.
TSR_DEVICE float maximum(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

TSR_DEVICE double maximum(double x, double y) { return x > y || x != x ? x : y; }

// Adds `part` to `total`, and leaves in `part` what that addition rounded away. The next product
// accumulates on top of it, so a sum of any length is compensated with no further registers.
template <class T>
TSR_DEVICE void promote(T& total, T& part) {
  T const sum = total + part;
  part -= sum - total;
  total = sum;
}

template <class T>
TSR_DEVICE T warp_sum(T x) {
#pragma unroll
  for (int lanes = 16; lanes > 0; lanes /= 2) x += __shfl_xor_sync(kWholeWarp, x, lanes);
  return x;
}

// Of numbers that are not negative, whose bits order as integers do.
TSR_DEVICE float warp_max(float x) {
  return __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(x)));
}

TSR_DEVICE float warp_min(float x) {
  return __uint_as_float(__reduce_min_sync(kWholeWarp, __float_as_uint(x)));
}

}  // namespace tsr
