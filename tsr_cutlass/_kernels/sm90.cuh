// The Hopper first pass and split engine. The emitted GemmUniversal names three tags from here,
// which give CUTLASS's cooperative kernel our mainloop, epilogue and tile scheduler.
#pragma once

#include "cutlass/cutlass.h"
#include "cute/tensor.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/kernel/gemm_universal.hpp"
#include "strips.cuh"

namespace tsr::sm90 {

using namespace cute;

template <bool Split>
struct MainloopTag {};
template <bool Split>
struct EpilogueTag {};
template <bool Split>
struct SchedulerTag {};

constexpr int kConsumers = 256;

// Tells the compiler that a warp's lanes agree, so that it keeps what follows in uniform registers.
TSR_DEVICE int uniform(int x) { return __shfl_sync(kWholeWarp, x, 0); }

// The half of a tile's rows that this warpgroup computes.
TSR_DEVICE int own_half() { return uniform(threadIdx.x % kConsumers / 128); }

// The split engine has one map of B for each of its widths.
struct Maps {
  TmaDescriptor a, b[3];
};

// What the three parts share. Each thread has its own, in registers.
struct Context {
  Call const* call;
  TmaDescriptor const *a, *b;
  float2* squares;  // per tile of the block: the checkpoints' squares in the thread's two rows
};

// The first pass walks all tiles in raster order, a cluster at a time. The split engine walks its
// list, and a narrow block takes part of a tile.
template <bool Split, class Block, class Cluster>
struct Walk {
  static constexpr int kWidth = size<1>(Block{}), kDown = size<0>(Cluster{}),
                       kAcross = size<1>(Cluster{});
  static constexpr int kParts = Split ? kTile / kWidth : 1;

  static TSR_DEVICE int rows(Call const& call) { return blocks_of(call.a.panels, kDown); }
  static TSR_DEVICE int columns(Call const& call) { return blocks_of(call.n, kWidth * kAcross); }

  static TSR_DEVICE int turns(Call const& call) {
    if constexpr (Split) return uniform(call.counters->listed[kSplitEngine]) * kParts;
    return uniform(skips_first_pass(call)) ? 0 : rows(call) * columns(call) * call.batch.count;
  }

  // The first entry of this block's work.
  static TSR_DEVICE Tile corner(Call const& call, int turn) {
    Tile at;
    if constexpr (Split) {
      at = tile_at(call, uniform(call.lists[turn / kParts]));
      at.column = at.column * kParts + turn % kParts;
    } else {
      at = rasterize(turn, rows(call), columns(call), blocks_of(call.raster, kDown));
      at.row = at.row * kDown + blockIdx.x % kDown, at.column = at.column * kAcross + blockIdx.y;
    }
    return {at.batch, at.row * kTile, at.column * kWidth};
  }
};

// Passes only the turn, as the tile's M index: the split engine has no registers for coordinates.
template <bool Split, class Block, class Cluster>
struct Scheduler : cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90 {
  using Params = Context;
  using Order = Walk<Split, Block, Cluster>;
  int turns;

  TSR_DEVICE explicit Scheduler(Context const& context) {
    await_previous_kernel();
    admit_next_kernel();  // in this order: sums.cuh reads the cast's statistics at once
    turns = Order::turns(*context.call);
  }

  TSR_DEVICE WorkTileInfo work(int turn) const { return {turn, 0, 0, turn < turns}; }

  TSR_DEVICE WorkTileInfo initial_work_tile_info(Cluster) {
    return work(blockIdx.x / Order::kDown);
  }

  template <class... Unused>
  TSR_DEVICE auto fetch_next_work(WorkTileInfo done, Unused&&...) {
    return make_tuple(work(done.M_idx + gridDim.x / Order::kDown), true);
  }

  template <class Accumulator>
  static TSR_DEVICE void fixup(Context const&, WorkTileInfo const&, Accumulator&, int, int) {}
  static TSR_DEVICE bool compute_epilogue(WorkTileInfo const&, Context const&) { return true; }
  static TSR_DEVICE bool requires_separate_reduction(Context const&) { return false; }
};

// CUTLASS's TMA and wgmma mainloop, run in segments. Its tensor maps come from cuda-python, and
// each operand has a batch index of its own, so that a broadcast matrix is cast only once.
template <bool Split, class Stock>
struct Mainloop : Stock {
  using typename Stock::MainloopPipeline;
  using typename Stock::PipelineState;
  using typename Stock::TensorStorage;
  using typename Stock::TileShape;
  using Cluster = typename Stock::DispatchPolicy::ClusterShape;
  static constexpr int kWidth = size<1>(TileShape{}), kDepth = size<2>(TileShape{});
  static constexpr int kDown = size<0>(Cluster{}), kAcross = size<1>(Cluster{});
  static_assert(kDepth == 64 && 2 * kPromotion == kDepth, "a stage is one 128-byte swizzle wide");

  struct Arguments {};
  struct Params : Context {
    uint32_t tma_transaction_bytes = Stock::TmaTransactionBytes;
  };

  static TSR_DEVICE void prefetch_tma_descriptors(Context const& context) {
    prefetch_tma_descriptor(context.a), prefetch_tma_descriptor(context.b);
  }

  // The kernel takes only the shapes of these.
  template <class Problem>
  TSR_DEVICE auto load_init(Problem const& problem, Context const&) const {
    auto [m, n, k, l] = problem;
    auto tiled = [&](int rows, auto step) {
      return local_tile(make_identity_tensor(make_shape(rows, get<2>(problem), get<3>(problem))),
                        TileShape{}, make_coord(_, _, _), step);
    };
    return make_tuple(tiled(m, Step<_1, X, _1>{}), tiled(n, Step<X, _1, _1>{}));
  }

  // Each block of a cluster fetches its share of a panel, for all the blocks that read it.
  template <int Rows, int Sharers>
  static TSR_DEVICE void fetch(TmaDescriptor const* map, uint64_t* barrier, cutlass::half_t* stage,
                               int share, uint16_t mask, int k, int row, int matrix) {
    constexpr auto kHint = uint64_t(TMA::CacheHintSm90::EVICT_NORMAL);
    int const first = share * (Rows / Sharers);
    if constexpr (Sharers == 1) {
      SM90_TMA_LOAD_3D::copy(map, barrier, kHint, stage, k, row, matrix);
    } else {
      SM90_TMA_LOAD_MULTICAST_3D::copy(map, barrier, mask, kHint, stage + first * kDepth, k,
                                       row + first, matrix);
    }
  }

  // The blocks of a wave share panels through L2, but only while they are at the same depth. So
  // each waits for the rest to begin. The wait is bounded, since they may not all be running.
  static TSR_DEVICE void keep_pace(Call const& call, int turn, int stages) {
    constexpr int kLeastStages = 256, kCyclesPerStage = 64;  // a stage takes about 800
    if (stages < kLeastStages) return;
    int const wave_end = min(turn - blockIdx.x + gridDim.x, call.counters->listed[kSplitEngine]);
    int64_t const deadline = clock64() + int64_t(stages) * kCyclesPerStage;
    atomicAdd(&call.counters->begun, 1);
    while (__ldcv(&call.counters->begun) < wave_end && clock64() < deadline) __nanosleep(100);
  }

  template <class Inputs, class Coord, class Iterator>
  TSR_DEVICE void load(Context const& context, MainloopPipeline pipeline, PipelineState write,
                       Inputs const&, Coord const& turn, Iterator, int stages, int lane,
                       uint32_t rank, TensorStorage& shared) {
    Call const& call = *context.call;
    Tile const at = Walk<Split, TileShape, Cluster>::corner(call, get<0>(turn));
    int const a = matrix_of(call, call.a, at.batch), b = matrix_of(call, call.b, at.batch);
    int const x = rank % kDown, y = rank / kDown;
    uint16_t same_row = 0, same_column = ((1 << kDown) - 1) << y * kDown;
    for (int j = 0; j < kAcross; ++j) same_row |= 1 << (x + j * kDown);
    if (Split && kWidth == kTile && lane == 0) keep_pace(call, get<0>(turn), stages);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; lane == 0 && i < stages; ++i, ++write) {
      int const k = i * kDepth;
      pipeline.producer_acquire(write);
      uint64_t* barrier = pipeline.producer_get_barrier(write);
      fetch<kTile, kAcross>(context.a, barrier,
                            shared.smem_A.data() + write.index() * kTile * kDepth, y, same_row, k,
                            at.row, a);
      fetch<kWidth, kDown>(context.b, barrier,
                           shared.smem_B.data() + write.index() * kWidth * kDepth, x, same_column,
                           k, at.column, b);
    }
    __syncwarp();
  }

  template <class Accumulator>
  TSR_DEVICE void mma(MainloopPipeline pipeline, PipelineState read, Accumulator& result,
                      int stages, int thread, TensorStorage& shared, Context const& context) {
    typename Stock::TiledMma mma;
    auto slice = mma.get_slice(uniform(thread / 128) * 128);
    Tensor a = slice.make_fragment_A(slice.partition_A(
        make_tensor(make_smem_ptr(shared.smem_A.data()), typename Stock::SmemLayoutA{})));
    Tensor b = slice.make_fragment_B(slice.partition_B(
        make_tensor(make_smem_ptr(shared.smem_B.data()), typename Stock::SmemLayoutB{})));
    auto multiply = [&](Accumulator& sums, PipelineState stage, int of_a, int of_b) {
      cute::gemm(mma, a(_, _, of_a, stage.index()), b(_, _, of_b, stage.index()), sums);
      mma.accumulate_ = GMMA::ScaleOut::One;
    };
    auto restart = [&] { mma.accumulate_ = GMMA::ScaleOut::Zero; };
    restart();
    if constexpr (Split) {
      split_products(pipeline, read, result, stages, multiply, restart);
    } else {
      checkpointed_product(pipeline, read, result, stages, multiply, context.squares);
    }
  }

  TSR_DEVICE void mma_tail(MainloopPipeline, PipelineState, int) {}

 private:
  template <class Accumulator, class Multiply>
  static TSR_DEVICE void checkpointed_product(MainloopPipeline& pipeline, PipelineState read,
                                              Accumulator& sums, int stages, Multiply multiply,
                                              float2* squares) {
    for (int tile = 0; tile < kWidth / kTile; ++tile) squares[tile] = {};
    PipelineState release = read;
    CUTLASS_PRAGMA_NO_UNROLL
    for (int length = first_segment(own_half()) / kDepth; stages > 0;
         stages -= length, length = kSegment / kDepth) {
      warpgroup_fence_operand(sums);
      CUTLASS_PRAGMA_NO_UNROLL
      for (int i = 0; i < min(stages, length); ++i, ++read) {
        pipeline.consumer_wait(read);
        warpgroup_arrive();
        CUTLASS_PRAGMA_UNROLL
        for (int k = 0; k < kDepth / kMmaDepth; ++k) multiply(sums, read, k, k);
        warpgroup_commit_batch();
        if (i > 0) {
          warpgroup_wait<1>();
          pipeline.consumer_release(release);
          ++release;
        }
      }
      warpgroup_wait<0>();
      warpgroup_fence_operand(sums);
      pipeline.consumer_release(release);
      ++release;
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < size(sums); ++i) {
        float& sum = i % 4 < 2 ? squares[i / 64].x : squares[i / 64].y;
        sum = fmaf(sums(i), sums(i), sum);
      }
    }
  }

  // A stage holds high, low, high, low. The small products go first, since each addition to a large
  // sum truncates. Their sum is promoted in two levels, because one long chain of equal terms would
  // round the same way each time.
  //
  // The two warpgroups take turns, so that one multiplies while the other adds. Left alone they can
  // fall into step, which costs a fifth of the speed.
  template <class Accumulator, class Multiply, class Restart>
  static TSR_DEVICE void split_products(MainloopPipeline& pipeline, PipelineState read,
                                        Accumulator& total, int stages, Multiply multiply,
                                        Restart restart) {
    constexpr int kInnerStages = 16, kTurnBarriers = 14;  // 14 and 15, which CUTLASS leaves free
    int const half = own_half();
    auto await_turn = [&] {
      asm volatile("bar.sync %0, %1;" ::"r"(kTurnBarriers + half), "n"(kConsumers) : "memory");
    };
    auto pass_turn = [&] {
      asm volatile("bar.arrive %0, %1;" ::"r"(kTurnBarriers + 1 - half), "n"(kConsumers)
                   : "memory");
    };
    if (half) pass_turn();
    PipelineState release = read;
    Accumulator part, inner;
    clear(total), clear(inner);
    CUTLASS_PRAGMA_NO_UNROLL
    for (; stages > 0; stages -= kInnerStages) {
      CUTLASS_PRAGMA_NO_UNROLL
      for (int left = min(stages, kInnerStages); left > 0; --left, ++release) {
        restart();
        pipeline.consumer_wait(read);
        await_turn();
        warpgroup_fence_operand(part);
        warpgroup_arrive();
        CUTLASS_PRAGMA_UNROLL
        for (int k = 0; k < 4; ++k) multiply(part, read, k, k ^ 1);
        multiply(part, read, 0, 0), multiply(part, read, 2, 2);
        warpgroup_commit_batch();
        if (!(half && left == 1 && stages <= kInnerStages)) pass_turn();  // none after the last
        ++read;
        warpgroup_wait<0>();
        warpgroup_fence_operand(part);
        pipeline.consumer_release(release);
        CUTLASS_PRAGMA_UNROLL
        for (int i = 0; i < size(part); ++i) inner(i) += part(i);
      }
      CUTLASS_PRAGMA_UNROLL
      for (int i = 0; i < size(part); ++i) promote(total(i), inner(i));
    }
  }
};

// Hands each warp's 16 rows to the visitor tree. CUTLASS's own epilogue stores by TMA, which needs
// rows of the result to be 16-byte aligned; this one takes any strides and any `out`.
template <bool Split, class Cluster, class Tree>
struct Epilogue {
  using Params = Context;
  using ElementC = void;
  using ElementD = Real;
  using StrideC = Stride<int64_t, _1, int64_t>;
  using StrideD = StrideC;
  using LoadPipeline = cutlass::PipelineTransactionAsync<0>;
  using LoadPipelineState = cutlass::PipelineState<0>;
  using StorePipeline = cutlass::PipelineTmaStore<0>;
  using StorePipelineState = cutlass::PipelineState<0>;
  using PipelineStorage = typename LoadPipeline::SharedStorage;
  static constexpr bool RequiresTransactionBytes = false;

  struct Arguments {};
  struct alignas(1024) TensorStorage {  // the mainloop's stages follow, and must stay aligned
    Staging warps[kConsumers / 32];
  };

  Context const& context;

  TSR_DEVICE Epilogue(Context const& context, TensorStorage&) : context(context) {}

  template <class Problem, class Block, class Coord, class Accumulator, class Mma>
  TSR_DEVICE auto store(LoadPipeline, LoadPipelineState loads, StorePipeline,
                        StorePipelineState stores, Problem, Block, Coord turn,
                        Accumulator const& sums, Mma, int, TensorStorage& shared, int) {
    constexpr int kWidth = size<1>(Block{}), kStrip = kWidth < kTile ? kWidth : kTile;
    int const warp = uniform(threadIdx.x % kConsumers / 32);
    Tile corner = Walk<Split, Block, Cluster>::corner(*context.call, get<0>(turn));
    corner.row += warp * kStripRows;
    finish_strips<Tree, Split, 1, kWidth / kStrip, kStrip / kStepColumns>(
        *context.call, corner, context.squares, shared.warps[warp],
        [&](int strip, int block, int i) { return sums(strip * kStrip / 2 + block * 4 + i); });
    return make_tuple(loads, stores);
  }

  // Nothing is loaded or stored by TMA.
  static TSR_DEVICE void prefetch_tma_descriptors(Context const&) {}
  TSR_DEVICE bool is_producer_load_needed() const { return false; }
  template <class... Unused>
  TSR_DEVICE LoadPipelineState load(Unused&&...) {
    return {};
  }
  template <class... Unused>
  TSR_DEVICE void load_tail(Unused&&...) {}
  template <class... Unused>
  TSR_DEVICE void store_tail(Unused&&...) {}
};

template <class Kernel>
TSR_DEVICE void run(Call const& call, TmaDescriptor const& a, TmaDescriptor const& b, int depth) {
  extern __shared__ __align__(1024) char memory[];
  float2 squares[2] = {};
  Context const context{&call, &a, &b, squares};
  typename Kernel::Params const params{cutlass::gemm::GemmUniversalMode::kBatched,
                                       {call.m, call.n, depth, call.batch.count},
                                       {context},
                                       context,
                                       {},
                                       context};
  Kernel()(params, memory);
}

template <class Kernel>
TSR_DEVICE void first_pass(Call const& call, Maps const& maps) {
  run<Kernel>(call, maps.a, maps.b[0], call.k);
}

// With fewer tiles than SMs, narrower blocks share each tile. Every entry still sums in the same
// order, which dividing K would not allow.
template <class Whole, class Half, class Quarter>
TSR_DEVICE void split(Call const& call, Maps const& maps) {
  begin_kernel();
  int const count = uniform(call.counters->listed[kSplitEngine]);
  int const depth = 2 * call.pitch;
  if (count == 0) return;
  if (4 * count <= gridDim.x) {
    run<Quarter>(call, maps.a, maps.b[2], depth);
  } else if (2 * count <= gridDim.x) {
    run<Half>(call, maps.a, maps.b[1], depth);
  } else {
    run<Whole>(call, maps.a, maps.b[0], depth);
  }
}

}  // namespace tsr::sm90

template <class A, class LayoutA, int AlignA, class B, class LayoutB, int AlignB, class Block,
          class Cluster, class Stages, bool Split>
struct cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, A, LayoutA, AlignA, B, LayoutB, AlignB,
    float, Block, Cluster, Stages, tsr::sm90::MainloopTag<Split>> {
  using CollectiveOp = tsr::sm90::Mainloop<
      Split, typename CollectiveBuilder<arch::Sm90, arch::OpClassTensorOp, A, LayoutA, AlignA, B,
                                        LayoutB, AlignB, float, Block, Cluster, Stages,
                                        KernelTmaWarpSpecializedCooperative>::CollectiveOp>;
};

template <class Block, class Cluster, class Tile, class Compute, class C, class LayoutC, int AlignC,
          class D, class LayoutD, int AlignD, bool Split, class Tree>
struct cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Block, Cluster, Tile, float, Compute, C,
    LayoutC, AlignC, D, LayoutD, AlignD, tsr::sm90::EpilogueTag<Split>, Tree> {
  using CollectiveOp = tsr::sm90::Epilogue<Split, Cluster, Tree>;
};

template <bool Split, class Block, class Cluster, uint32_t Stages>
struct cutlass::gemm::kernel::detail::TileSchedulerSelector<
    tsr::sm90::SchedulerTag<Split>, cutlass::arch::Sm90, Block, Cluster, Stages> {
  using Scheduler = tsr::sm90::Scheduler<Split, Block, Cluster>;
};
