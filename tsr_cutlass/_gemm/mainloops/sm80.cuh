// What the first pass and the split engine share on mma.sync, for every GPU from Ampere on: the
// emitted CUTLASS kernel's cp.async pipeline and warp-level MMA. Each adds its own loop over K.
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

template <class Emitted, class Tree, class Mma = typename ZeroFilled<typename Emitted::Mma>::Type>
struct Frame : Mma {
  using Warp = typename Mma::Operator;
  static constexpr int kStages = Mma::Detail::kStages;
  using Sums = typename Mma::FragmentC;
  static constexpr int kThreads = Emitted::kThreadCount, kWidth = Mma::Shape::kN;
  static constexpr int kDepth = Mma::Shape::kK, kGroups = Mma::kWarpGemmIterations;
  static constexpr int kStrips = Warp::Shape::kM / kStripRows;
  static_assert(kTile % Warp::Shape::kN == 0, "a strip lies within one tile");

  struct WarpScratch : Staging<Warp::Shape::kM, Warp::Shape::kN> {
    Tile corner;  // each strip reads it again, so that it holds no registers in between
  };

  union SharedStorage {
    typename Mma::SharedStorage mainloop;
    WarpScratch warps[kThreads / 32];
  };

  struct Fragments {
    typename Warp::FragmentA a;
    typename Warp::FragmentB b;
  };

  typename Mma::IteratorA from_a;
  typename Mma::IteratorB from_b;
  int to_fetch;

  static TSR_DEVICE SharedStorage& shared() {
    extern __shared__ __align__(1024) char memory[];
    return *reinterpret_cast<SharedStorage*>(memory);
  }

  // A warp's place among those of its block.
  static TSR_DEVICE int warp_down() {
    return cutlass::canonical_warp_idx_sync() % Mma::WarpCount::kM;
  }

  static TSR_DEVICE int warp_across() {
    return cutlass::canonical_warp_idx_sync() / Mma::WarpCount::kM;
  }

  template <class Iterator>
  static TSR_DEVICE Iterator iterate(Product const& call, Panels const& x, int batch, int row,
                                     int begin, int stages, bool is_b) {
    int const pitch = x.pitch, rows = x.rows - row, depth = stages * kDepth;
    auto* data = static_cast<cutlass::half_t*>(x.data) + begin;
    return Iterator(typename Iterator::Layout(pitch),
                    data + (int64_t(matrix_of(call, x, batch)) * x.rows + row) * pitch,
                    is_b ? cutlass::MatrixCoord(depth, rows) : cutlass::MatrixCoord(rows, depth),
                    opaque(threadIdx.x), {0, 0});
  }

  TSR_DEVICE Frame(TensorCall const& call, Tile at, int begin, int stages, int thread)
      : Mma(shared().mainloop, thread, warp_uniform(thread / 32), thread % 32),
        from_a(
            iterate<typename Mma::IteratorA>(call, call.a, at.batch, at.row, begin, stages, false)),
        from_b(iterate<typename Mma::IteratorB>(call, call.b, at.batch, at.column, begin, stages,
                                                true)),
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

  // Adds that many stages to the sums. Fragments are read one group ahead, so that the barrier
  // hides behind the last group's MMAs: the first must have been read already.
  TSR_DEVICE void multiply_stages(Fragments (&fragments)[2], Sums& sums, int stages) {
    CUTLASS_PRAGMA_NO_UNROLL
    for (; stages > 0; --stages) {
      CUTLASS_PRAGMA_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        read(fragments[(group + 1) % 2], (group + 1) % kGroups);
        Warp()(sums, fragments[group % 2].a, fragments[group % 2].b, sums);
        if (group + 1 < kGroups) fetch(group);
        if (group + 2 == kGroups) fetch(group + 1), next_stage();
      }
    }
  }

  // Replaces `sums` by those of the block at `at`, over `stages` from the stored value `begin` on.
  // `loop(gemm)` is the loop over them.
  template <class Loop>
  static TSR_DEVICE void multiply(TensorCall const& call, Tile at, int begin, int stages,
                                  Sums& sums, Loop loop) {
    sums.clear();
    Frame gemm(call, at, begin, stages, unsigned(opaque(threadIdx.x)) % kThreads);
    loop(gemm);
    cutlass::arch::cp_async_wait<0>();
    __syncthreads();
  }

  template <bool Checkpoints, class Squares>
  static TSR_DEVICE void finish(TensorCall const& call, Tile at, Sums const& sums,
                                Squares squares) {
    constexpr int kSteps = Warp::Shape::kN / kStepColumns;
    int const warp = cutlass::canonical_warp_idx_sync();
    at.row += warp % Mma::WarpCount::kM * Warp::Shape::kM;
    at.column += warp / Mma::WarpCount::kM * Warp::Shape::kN;
    WarpScratch& own = shared().warps[warp];
    if (own_lane() == 0) own.corner = at;
    fetch_scales(call, at, own);
    __syncwarp();
    finish_strips<Tree, Checkpoints, kStrips, 1, kSteps>(
        call, own.corner, kSteps, own,
        [&](int strip, int block, int i) { return sums[(block * kStrips + strip) * 4 + i]; },
        squares);
  }
};

}  // namespace tsr::sm80
