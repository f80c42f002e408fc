// The first pass and split engine on mma.sync, for every GPU from Ampere on. Both run the emitted
// kernel's cp.async pipeline and warp-level MMA, with a loop over K of their own.
#pragma once

#include "cutlass/cutlass.h"
#include "cutlass/gemm/kernel/default_gemm_universal.h"
#include "strips.cuh"

namespace tsr::sm80 {

// The same pipeline, with zeros outside the matrix: stale values there would enter the checkpoints.
template <class Mma>
struct ZeroFilled;

template <class Shape, class FromA, class ToA, auto CacheA, class FromB, class ToB, auto CacheB,
          class C, class LayoutC, class Policy, int Stages, auto Clear>
struct ZeroFilled<cutlass::gemm::threadblock::MmaMultistage<
    Shape, FromA, ToA, CacheA, FromB, ToB, CacheB, C, LayoutC, Policy, Stages, Clear>> {
  using Type =
      cutlass::gemm::threadblock::MmaMultistage<Shape, FromA, ToA, CacheA, FromB, ToB, CacheB, C,
                                                LayoutC, Policy, Stages,
                                                cutlass::gemm::SharedMemoryClearOption::kZfill>;
};

template <bool Split, class Emitted, class Tree,
          class Mma = typename ZeroFilled<typename Emitted::Mma>::Type>
struct Gemm : Mma {
  using Warp = typename Mma::Operator;
  using Sums = typename Mma::FragmentC;
  static constexpr int kThreads = Emitted::kThreadCount, kWidth = Mma::Shape::kN;
  static constexpr int kDepth = Mma::Shape::kK, kGroups = Mma::kWarpGemmIterations;
  static constexpr int kStrips = Warp::Shape::kM / kStripRows;
  static_assert(kTile % Warp::Shape::kN == 0, "a strip lies within one tile");

  union SharedStorage {
    typename Mma::SharedStorage mainloop;
    Staging warps[kThreads / 32];
  };

  struct Fragments {
    typename Warp::FragmentA a;
    typename Warp::FragmentB b;
  };

  typename Mma::IteratorA from_a;
  typename Mma::IteratorB from_b;
  int to_fetch;

  template <class Iterator>
  static TSR_DEVICE Iterator iterate(Call const& call, Operand const& x, int batch, int row,
                                     bool is_b) {
    int const pitch = call.pitch * (Split ? 2 : 1), rows = x.rows - row;
    auto* data = static_cast<cutlass::half_t*>(Split ? x.split : x.half);
    return Iterator(typename Iterator::Layout(pitch),
                    data + (int64_t(matrix_of(call, x, batch)) * x.rows + row) * pitch,
                    is_b ? cutlass::MatrixCoord(pitch, rows) : cutlass::MatrixCoord(rows, pitch),
                    threadIdx.x, {0, 0});
  }

  TSR_DEVICE Gemm(Call const& call, SharedStorage& shared, Tile at, int warp, int stages)
      : Mma(shared.mainloop, threadIdx.x, warp, threadIdx.x % 32),
        from_a(iterate<typename Mma::IteratorA>(call, call.a, at.batch, at.row, false)),
        from_b(iterate<typename Mma::IteratorB>(call, call.b, at.batch, at.column, true)),
        to_fetch(stages) {
    this->prologue(from_a, from_b, to_fetch);
    this->gmem_wait();
    mask_past_the_end();
  }

  TSR_DEVICE void mask_past_the_end() {
    from_a.clear_mask(to_fetch == 0), from_b.clear_mask(to_fetch == 0);
  }

  // Takes the next 16 of K from shared memory.
  TSR_DEVICE void read(Fragments& to, int group) {
    this->warp_tile_iterator_A_.set_kgroup_index(group), this->warp_tile_iterator_A_.load(to.a);
    this->warp_tile_iterator_B_.set_kgroup_index(group), this->warp_tile_iterator_B_.load(to.b);
    ++this->warp_tile_iterator_A_, ++this->warp_tile_iterator_B_;
  }

  TSR_DEVICE void fetch(int group) {
    this->copy_tiles_and_advance(from_a, from_b, group * Mma::Detail::kAccessesPerGroupA,
                                 group * Mma::Detail::kAccessesPerGroupB);
  }

  TSR_DEVICE void next_stage() {
    cutlass::arch::cp_async_fence();
    this->gmem_wait();
    this->advance_smem_write_stage(from_a, from_b);
    this->advance_smem_read_stage();
    --to_fetch;
    mask_past_the_end();
  }

  // Fragments are read one group ahead, so that the barrier hides behind the last group's MMAs.
  TSR_DEVICE void checkpointed_product(Sums& sums, float2 (&squares)[kStrips], int stages,
                                       int half) {
    static_assert(2 * Warp::Shape::kM == kTile, "a warp's rows are half of a tile's");
    Fragments fragments[2];
    read(fragments[0], 0);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int left = first_segment(half) / kDepth; stages > 0; left = kSegment / kDepth) {
      left = min(stages, left), stages -= left;
      CUTLASS_PRAGMA_NO_UNROLL
      for (; left > 0; --left) {
        CUTLASS_PRAGMA_UNROLL
        for (int group = 0; group < kGroups; ++group) {
          read(fragments[(group + 1) % 2], (group + 1) % kGroups);
          Warp()(sums, fragments[group % 2].a, fragments[group % 2].b, sums);
          if (group + 1 < kGroups) fetch(group);
          if (group + 2 == kGroups) fetch(group + 1), next_stage();
        }
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Sums::kElements; ++i) {
        float& sum = i % 4 < 2 ? squares[i / 4 % kStrips].x : squares[i / 4 % kStrips].y;
        sum = fmaf(sums[i], sums[i], sum);
      }
    }
  }

  // A stage holds high, low, high, low. The small products go first, as on Hopper.
  TSR_DEVICE void split_products(Sums& total) {
    Sums part;
    part.clear();
#pragma unroll 2  // so that `total` alternates between two sets of registers, with no moves
    while (to_fetch > 1 - Mma::Detail::kStages) {
      Fragments high[2], low;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < 2; ++i) {
        read(high[i], 2 * i), read(low, 2 * i + 1);
        Warp()(part, high[i].a, low.b, part), fetch(2 * i);
        Warp()(part, low.a, high[i].b, part), fetch(2 * i + 1);
      }
      next_stage();
      Warp()(part, high[0].a, high[0].b, part), Warp()(part, high[1].a, high[1].b, part);
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < Sums::kElements; ++i) promote(total[i], part[i]);
    }
  }

  static TSR_DEVICE Tile corner(Call const& call, int turn) {
    Tile const at = Split ? tile_at(call, call.lists[turn])
                          : rasterize(turn, call.a.panels, blocks_of(call.n, kWidth), call.raster);
    return {at.batch, at.row * kTile, at.column * kWidth};
  }

  static TSR_DEVICE void run_block(Call const& call, int turn) {
    extern __shared__ __align__(128) char memory[];
    auto& shared = *reinterpret_cast<SharedStorage*>(memory);
    int const warp = cutlass::canonical_warp_idx_sync(),
              stages = call.pitch * (Split ? 2 : 1) / kDepth;
    Tile at = corner(call, turn);
    Sums sums;
    sums.clear();
    float2 squares[kStrips] = {};
    Gemm gemm(call, shared, at, warp, stages);
    if constexpr (Split) {
      gemm.split_products(sums);
    } else {
      gemm.checkpointed_product(sums, squares, stages, warp % Mma::WarpCount::kM);
    }
    cutlass::arch::cp_async_wait<0>();
    __syncthreads();
    at = corner(call, turn);  // again, so that it takes no registers in the mainloop
    at.row += warp % Mma::WarpCount::kM * Warp::Shape::kM;
    at.column += warp / Mma::WarpCount::kM * Warp::Shape::kN;
    finish_strips<Tree, Split, kStrips, 1, Warp::Shape::kN / kStepColumns>(
        call, at, squares, shared.warps[warp],
        [&](int strip, int block, int i) { return sums[(block * kStrips + strip) * 4 + i]; });
  }

  static TSR_DEVICE void run(Call const& call) {
    await_previous_kernel();
    admit_next_kernel();  // in this order: sums.cuh reads the cast's statistics at once
    if constexpr (Split) {
      for (int turn = blockIdx.x; turn < call.counters->listed[kSplitEngine]; turn += gridDim.x) {
        run_block(call, turn);
        __syncthreads();
      }
    } else if (!skips_first_pass(call)) {
      run_block(call, blockIdx.x);
    }
  }
};

}  // namespace tsr::sm80
