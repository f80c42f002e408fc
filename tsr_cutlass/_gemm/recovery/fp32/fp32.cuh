// The IEEE FP32 engine: CUTLASS's grouped GEMM, with one flagged tile to a group.
#pragma once

#include "cutlass/cutlass.h"
#include "cutlass/gemm/kernel/default_gemm_grouped.h"
#include "raw.cuh"

namespace tsr::grouped {

namespace threadblock = cutlass::gemm::threadblock;

// The emitted mainloop with other settings for its shared memory. Without padding, an operand that
// is transposed on its way in has all of a row's K in one bank. And the stages start as zeros, so
// that rows outside the matrix never look like inf or NaN.
template <class Mma>
struct Padded;

template <class Shape, class FromA, class ToA, auto CacheA, class FromB, class ToB, auto CacheB,
          class C, class LayoutC, class Policy, int Stages, auto Clear>
struct Padded<threadblock::MmaMultistage<Shape, FromA, ToA, CacheA, FromB, ToB, CacheB, C, LayoutC,
                                         Policy, Stages, Clear>> {
  using Type = threadblock::MmaMultistage<
      Shape, FromA, ToA, CacheA, FromB, ToB, CacheB, C, LayoutC,
      threadblock::MmaPolicy<typename Policy::Operator, cutlass::MatrixShape<kPadding, 0>,
                             cutlass::MatrixShape<0, kPadding>, Policy::kPartitionsK>,
      Stages, cutlass::gemm::SharedMemoryClearOption::kClearLastStage>;
};

// Names the mainloop's private PipeState, which its public mac_loop_iter takes.
template <class Mma, class State, class... Others>
State state_of(void (Mma::*)(State&, Others...));

// CUTLASS's gemm_iters, except that each stage's sums are promoted into compensated totals.
template <class Mma>
struct Compensated : Mma {
  using Mma::Mma;
  using Sums = typename Mma::FragmentC;
  static_assert(Mma::Shape::kK == kFp32Chain, "a stage is one chain");

  // Compensation turns an infinite total into NaN, unless `KeepsInf`, which is slower.
  template <bool KeepsInf>
  TSR_DEVICE Sums multiply(int stages, typename Mma::IteratorA a, typename Mma::IteratorB b) {
    this->prologue(a, b, stages);
    this->gmem_wait();
    a.clear_mask(stages == 0), b.clear_mask(stages == 0);

    decltype(state_of(&Mma::mac_loop_iter)) state;
    this->warp_tile_iterator_A_.load(state.warp_loaded_frag_A_[0]);
    this->warp_tile_iterator_B_.load(state.warp_loaded_frag_B_[0]);
    ++this->warp_tile_iterator_A_, ++this->warp_tile_iterator_B_;
    state.warp_transformed_frag_A_[0] = state.warp_loaded_frag_A_[0];
    state.warp_transformed_frag_B_[0] = state.warp_loaded_frag_B_[0];

    Sums totals, sums;
    totals.clear(), sums.clear();
#pragma unroll 1
    while (stages > 1 - Mma::Detail::kStages) {  // it counts the stages that are still to load
      this->mac_loop_iter(state, sums, a, b, stages);
#pragma unroll
      for (int i = 0; i < Sums::kElements; ++i) {
        promote(totals[i], sums[i]);
        if (KeepsInf && !isfinite(sums[i])) sums[i] = 0;
      }
    }
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
    return totals;
  }
};

// The emitted kernel takes its number of groups from the host. This one visits the device's list.
template <class Emitted>
struct Kernel {
  using Mma = Compensated<typename Padded<typename Emitted::Mma>::Type>;
  using Sums = typename Mma::Sums;
  static constexpr int kThreads = Emitted::kThreadCount, kPitch = kTile + kPadding;
  static_assert(Mma::Shape::kM == kTile && Mma::Shape::kN == kTile, "a group is one tile");

  union SharedStorage {
    typename Mma::SharedStorage mainloop;
    alignas(16) float totals[kTile][kPitch];
  };

  template <class Iterator>
  static TSR_DEVICE Iterator iterate(RawParams const& params, Matrix const& x, int batch, int row,
                                     int k, cutlass::MatrixCoord extent, int thread) {
    return Iterator(typename Iterator::Layout(pitch_of(x)),
                    address<float>(x, params.batch, batch, row, k), extent, thread, {0, 0});
  }

  // Leaves a group's sums in `shared.totals`. Returns whether they are all finite.
  template <bool KeepsInf>
  static TSR_DEVICE bool multiply(RawParams const& params, SharedStorage& shared, int group) {
    int const thread = opaque(threadIdx.x), warp = thread / 32, lane = thread % 32;
    auto const [at, slice] = ListedItem(params, group);
    int const rows = min(kTile, params.m - at.row), columns = min(kTile, params.n - at.column);
    int const k = slice.begin, depth = slice.end - k;
    using FromA = typename Mma::IteratorA;
    using FromB = typename Mma::IteratorB;
    Mma mma(shared.mainloop, thread, warp, lane);
    Sums const totals = mma.template multiply<KeepsInf>(
        blocks_of(depth, Mma::Shape::kK),
        iterate<FromA>(params, params.a, at.batch, at.row, k, {rows, depth}, thread),
        iterate<FromB>(params, params.b, at.batch, at.column, k, {depth, columns}, thread));

    typename Mma::Operator::IteratorC to({shared.totals[0], kPitch}, lane);
    to.add_tile_offset({warp % Mma::WarpCount::kM, warp / Mma::WarpCount::kM});
    to.store(totals);
    bool finite = true;
#pragma unroll
    for (int i = 0; i < Sums::kElements; ++i) finite &= isfinite(totals[i]);
    return __syncthreads_and(finite);
  }

  static TSR_DEVICE void run(RawParams const& params) {
    extern __shared__ __align__(16) char memory[];
    auto& shared = *reinterpret_cast<SharedStorage*>(memory);
    begin_kernel();
    for (int group = blockIdx.x; group < length_of(params, params.list) * params.slices;
         group += gridDim.x) {
      if (Tile const at = ListedItem(params, group).at; is_mirrored(params, at.row, at.column))
        continue;
      if (!multiply<false>(params, shared, group)) multiply<true>(params, shared, group);
      auto const [at, slice] = ListedItem(params, group);
      int const column = threadIdx.x % 32 * 4;
      write_block(params, at, slice, [&](auto const& writer) {
#pragma unroll 2
        for (int row = threadIdx.x / 32; row < kTile; row += kThreads / 32) {
          float4 const x = *reinterpret_cast<float4 const*>(&shared.totals[row][column]);
          float const sums[] = {x.x, x.y, x.z, x.w};
          writer.write(row, column, sums);
        }
      });
      __syncthreads();
    }
  }
};

}  // namespace tsr::grouped
