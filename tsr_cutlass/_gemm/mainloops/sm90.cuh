// What the first pass and the split engine share on Hopper. The emitted GemmUniversal names three
// tags from here, which give CUTLASS's cooperative kernel our mainloop, epilogue and tile
// scheduler.
//
// Each tag carries a policy, which defines:
//   Params          the kernel's argument, derived from TensorCall
//   kCheckpoints    whether `multiply` leaves the squares of checkpoints
//   work_count      how many work tiles there are. The grid's clusters take them round-robin
//   begin           waits for the previous kernel, and says whether this one still has to run
//   SharedWork      a WorkTile and its Witness, with anything that the policy adds
//   prepare         run by the loading warp: puts a work tile's SharedWork in shared memory
//   least_width     of any work tile
//   before_loading  what the loading warp does first, for each work tile
//   multiply        the loop over K, which fills in a CurrentWork
//   run_spare_warp  what the loading warpgroup's idle warps do meanwhile, in the Scratch
#pragma once

#include "cutlass/cutlass.h"
#include "cute/tensor.hpp"
// Only Hopper's cooperative kernel: the headers that gather all others take seconds to compile.
#include "cutlass/gemm/collective/collective_mma_decl.hpp"
#include "cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp"
#include "cutlass/gemm/collective/builders/sm90_gmma_builder.inl"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_cooperative.hpp"
#include "stages.cuh"
#include "strips.cuh"
#include "wgmma.cuh"

namespace tsr::sm90 {

using namespace cute;

template <class Policy>
struct MainloopTag {};
template <class Policy>
struct EpilogueTag {};
template <class Policy>
struct SchedulerTag {};

constexpr int kConsumers = 256;
constexpr int kSpareWarps = 2;  // of the loading warpgroup, which CUTLASS's kernel has hooks for
constexpr int kDepth = 64;      // of a stage: one 128-byte swizzle

TSR_DEVICE void end_thread() {
  asm volatile("exit;");
  __builtin_unreachable();
}

// The half of a tile's rows that this warpgroup computes.
TSR_DEVICE int own_half() { return warp_uniform(own_thread() % kConsumers / 128); }

// The strip of them that this warp does.
TSR_DEVICE int own_warp() { return warp_uniform(own_thread() % kConsumers / 32); }

// Each map of B has boxes twice as high as the one before, from the policy's least width up.
struct Maps {
  TmaDescriptor a, b[3];
};
static_assert(offsetof(Maps, b) == kMapBytes && sizeof(Maps) == kMapsPerKernel * kMapBytes);

// One part of the result over one slice of K. The loading warp has time to spare, so it computes
// this for the others.
struct alignas(16) WorkTile {
  Tile corner;
  int width;  // up to the emitted kernel's
  int first_stage, stages;
  int slice, number;  // of K, and the policy's own for that part of the result
};

// A multiplying thread's state for its current work tile.
struct CurrentWork {
  WorkTile const* work;
  bool complete;      // its sums hold all of K, so the epilogue runs
  float2 squares[2];  // per tile that it reaches into: the checkpoints', in the thread's two rows
  float const* column_roots;  // the warp's copy, once its cp.async group is complete
};

TSR_DEVICE Tile own_corner(CurrentWork const& current) {
  Tile const corner = current.work->corner;
  return {warp_uniform(corner.batch), warp_uniform(corner.row) + own_warp() * kStripRows,
          warp_uniform(corner.column)};
}

// While an epilogue runs, the loading warp can be one work tile ahead for each stage, plus one. A
// spare warp may be one further ahead.
constexpr int kWorkTiles = 9;

template <class Policy, int Widest>
struct alignas(1024) Scratch {  // the mainloop's stages follow, and must stay aligned
  Staging<kStripRows, Widest> warps[kConsumers / 32];
  typename Policy::Spare spares[kSpareWarps];
  typename Policy::SharedWork works[kWorkTiles];
};

// Calls act(Int<width>{}), since a wgmma's width is part of the instruction.
template <int First, int... Others, class Act>
TSR_DEVICE void with_width(int width, std::integer_sequence<int, First, Others...>, Act act) {
  if constexpr (sizeof...(Others) > 0) {
    if (width != First) return with_width(width, std::integer_sequence<int, Others...>{}, act);
  }
  act(Int<First>{});
}

// What the mainloop, the epilogue and the scheduler share. Each thread has a copy in registers.
struct Context {
  TensorCall const* call;
  Maps const* maps;
  CurrentWork* current;
  void* scratch;

  template <class Policy>
  TSR_DEVICE auto const& params() const {
    return static_cast<typename Policy::Params const&>(*call);
  }
};

// Passes only the work tile's number, as CUTLASS's M index. The mainloop counts the stages itself.
template <class Policy, class Block, class Cluster>
struct Scheduler : cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90 {
  using Params = Context;
  static constexpr int kDown = size<0>(Cluster{});
  int work_count;

  TSR_DEVICE explicit Scheduler(Context const& context) {
    work_count = Policy::work_count(context.params<Policy>());
  }

  TSR_DEVICE WorkTileInfo info(int work_id) const { return {work_id, 0, 0, work_id < work_count}; }

  TSR_DEVICE WorkTileInfo initial_work_tile_info(Cluster) { return info(blockIdx.x / kDown); }

  template <class... Unused>
  TSR_DEVICE auto fetch_next_work(WorkTileInfo done, Unused&&...) {
    return make_tuple(info(done.M_idx + gridDim.x / kDown), true);
  }

  template <class... Unused>
  static TSR_DEVICE int get_work_k_tile_count(Unused...) {
    return 0;
  }

  template <class Accumulator>
  static TSR_DEVICE void fixup(Context const&, WorkTileInfo const&, Accumulator&, int, int) {}

  static TSR_DEVICE bool compute_epilogue(WorkTileInfo const&, Context const& context) {
    return context.current->complete;
  }

  // CUTLASS uses this only to let the epilogue's spare warp start before the first loads.
  static TSR_DEVICE bool requires_separate_reduction(Context const&) { return true; }
};

constexpr int kRowBytes = kDepth * sizeof(half_t);  // of either operand, in a stage
constexpr int kDescribedBytes = 16;                 // the unit of a descriptor's fields

// The wgmma descriptor of swizzled rows. CuTe could derive it, but that takes a fifth of a build's
// time.
TSR_DEVICE GMMA::DescriptorIterator describe(half_t const* rows) {
  GmmaDescriptor x;
  x.bitfield.layout_type_ = uint8_t(GMMA::LayoutType::B128);
  x.bitfield.start_address_ = uint16_t(cast_smem_ptr_to_uint(rows) / kDescribedBytes);
  x.bitfield.base_offset_ = 0;
  x.bitfield.stride_byte_offset_ = 8 * kRowBytes / kDescribedBytes;
  x.bitfield.leading_byte_offset_ = 1;
  return {x};
}

// A multiplying warpgroup's view of the pipeline. `a` and `b` describe its first stage.
template <int Widest, class Pipeline, class State>
struct Feed {
  static constexpr int kWidest = Widest;
  Pipeline& pipeline;
  State& read;
  GMMA::DescriptorIterator a, b;

  // Multiplies those runs of 16 in the stage at `read`, into the first Width columns of `sums`.
  template <int Width, class Accumulator>
  TSR_DEVICE void multiply(Accumulator& sums, int of_a, int of_b, bool adds) const {
    constexpr int kRun = kMmaDepth * sizeof(half_t) / kDescribedBytes;
    constexpr int kRow = kRowBytes / kDescribedBytes;
    wgmma<Width>(sums, a[of_a * kRun + read.index() * (kTile * kRow)],
                 b[of_b * kRun + read.index() * (Widest * kRow)], adds);
  }

  // Multiplies and releases the next `count` stages. It calls `before(i)` before it waits for stage
  // i, and `issued(i)` once that stage's products are under way.
  template <int Width, class Accumulator, class Before, class Issued>
  TSR_DEVICE void multiply_stages(Accumulator& sums, int count, bool adds, Before before,
                                  Issued issued) {
    auto release = read;
    warpgroup_fence_operand(sums);
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; i < count; ++i, ++read) {
      before(i);
      pipeline.consumer_wait(read);
      warpgroup_arrive();
      CUTLASS_PRAGMA_UNROLL
      for (int k = 0; k < kDepth / kMmaDepth; ++k) multiply<Width>(sums, k, k, adds || i || k);
      warpgroup_commit_batch();
      issued(i);
      if (i > 0) {
        warpgroup_wait<1>();
        pipeline.consumer_release(release);
        ++release;
      }
    }
    warpgroup_wait<0>();
    warpgroup_fence_operand(sums);
    pipeline.consumer_release(release);
  }
};

// CUTLASS's TMA and wgmma mainloop, run in segments. Its tensor maps come from cuda-python, and
// each operand has a batch index of its own, so that a broadcast matrix is cast only once.
template <class Policy, class Stock>
struct Mainloop : Stock {
  using typename Stock::MainloopPipeline;
  using typename Stock::PipelineState;
  using typename Stock::TensorStorage;
  using typename Stock::TileShape;
  using Cluster = typename Stock::DispatchPolicy::ClusterShape;
  static constexpr int kWidest = size<1>(TileShape{});
  static constexpr int kDown = size<0>(Cluster{}), kAcross = size<1>(Cluster{});
  static_assert(size<2>(TileShape{}) == kDepth);

  static_assert(Stock::DispatchPolicy::Stages + 3 <= kWorkTiles);

  PipelineState state = {};  // of this thread, whether it loads or multiplies
  unsigned taken = 0;        // work tiles

  static TSR_DEVICE auto& scratch(Context const& context) {
    return *static_cast<Scratch<Policy, kWidest>*>(context.scratch);
  }

  static TSR_DEVICE void begin_or_end(typename Policy::Params const& params) {
    if (!Policy::begin(params)) end_thread();
  }

  struct Arguments {};
  struct Params : Context {
    uint32_t tma_transaction_bytes;  // of a stage of the least width
  };

  static TSR_DEVICE void prefetch_tma_descriptors(Context const& context) {
    prefetch_tma_descriptor(&context.maps->a), prefetch_tma_descriptor(context.maps->b);
  }

  // CUTLASS reads only the rank of these tensors, to turn the work tile's number into coordinates.
  template <class Problem>
  TSR_DEVICE auto load_init(Problem const&, Context const&) const {
    Tensor flat = make_tensor(static_cast<half_t*>(nullptr), Layout<Shape<_2, _2, _2, _2, _2>>{});
    return make_tuple(flat, flat);
  }

  // Each block of a cluster fetches its share of a panel, for all the blocks that read it.
  template <int Sharers>
  static TSR_DEVICE void load_box(TmaDescriptor const* map, uint64_t* barrier,
                                  cutlass::half_t* stage, int share, uint16_t mask, int k, int row,
                                  int rows, int matrix) {
    constexpr auto kHint = uint64_t(TMA::CacheHintSm90::EVICT_NORMAL);
    int const first = share * (rows / Sharers);
    if constexpr (Sharers == 1) {
      SM90_TMA_LOAD_3D::copy(map, barrier, kHint, stage, k, row, matrix);
    } else {
      SM90_TMA_LOAD_MULTICAST_3D::copy(map, barrier, mask, kHint, stage + first * kDepth, k,
                                       row + first, matrix);
    }
  }

  template <class Inputs, class Coord, class Iterator>
  TSR_DEVICE void load(Context const& context, MainloopPipeline pipeline, PipelineState,
                       Inputs const&, Coord const& coord, Iterator, int, int lane, uint32_t rank,
                       TensorStorage& shared) {
    auto const& params = context.params<Policy>();
    auto& work = scratch(context).works[taken % kWorkTiles];  // the first stage publishes it
    Policy::template prepare<Cluster>(params, get<0>(coord), work);
    if (taken == 0) begin_or_end(params);  // so that all of the above overlaps the previous kernel
    __syncwarp();
    Tile const at = work.corner;
    int const width = work.width, first = work.first_stage, stages = work.stages;
    int const a = matrix_of(params, params.a, at.batch), b = matrix_of(params, params.b, at.batch);
    int const x = rank % kDown, y = rank / kDown, least = Policy::least_width(params);
    TmaDescriptor const* const map_b = context.maps->b + __clz(least) - __clz(width);
    uint16_t same_row = 0, same_column = ((1 << kDown) - 1) << y * kDown;
    for (int j = 0; j < kAcross; ++j) same_row |= 1 << (x + j * kDown);
    if (lane == 0) Policy::before_loading(params, get<0>(coord), stages);
    PipelineState write = for_loading();
    CUTLASS_PRAGMA_NO_UNROLL
    for (int i = 0; lane == 0 && i < stages; ++i, ++write) {
      int const k = (first + i) * kDepth;
      pipeline.producer_acquire(write);
      if (width != least) pipeline.producer_expect_transaction(write, (width - least) * kRowBytes);
      uint64_t* barrier = pipeline.producer_get_barrier(write);
      load_box<kAcross>(&context.maps->a, barrier,
                        shared.smem_A.data() + write.index() * kTile * kDepth, y, same_row, k,
                        at.row, kTile, a);
      load_box<kDown>(map_b, barrier, shared.smem_B.data() + write.index() * kWidest * kDepth, x,
                      same_column, k, at.column, width, b);
    }
    state.advance(stages), ++taken;
    __syncwarp();
  }

  // The stages begin empty, so loading is one phase ahead.
  TSR_DEVICE PipelineState for_loading() const {
    return {state.index(), state.phase() ^ 1, state.count()};
  }

  TSR_DEVICE void load_tail(MainloopPipeline pipeline, PipelineState) {
    Stock::load_tail(pipeline, for_loading());
  }

  // The kernel calls this on one of the spare warps. Ending it here frees the kernel's registers.
  template <class... Unused>
  TSR_DEVICE void load_auxiliary(Context const& context, Unused&&...) {
    Policy::run_spare_warp(context.params<Policy>(), 0, scratch(context));
    end_thread();
  }

  template <class Accumulator>
  TSR_DEVICE void mma(MainloopPipeline pipeline, PipelineState, Accumulator& result, int, int,
                      TensorStorage& shared, Context const& context) {
    static_assert(is_same_v<typename Stock::SmemLayoutAtomA, GMMA::Layout_K_SW128_Atom<half_t>> &&
                  is_same_v<typename Stock::SmemLayoutAtomB, GMMA::Layout_K_SW128_Atom<half_t>>);
    Feed<kWidest, MainloopPipeline, PipelineState> feed{
        pipeline, state, describe(shared.smem_A.data() + own_half() * (kTile / 2) * kDepth),
        describe(shared.smem_B.data())};
    if (taken == 0) begin_or_end(context.params<Policy>());
    pipeline.consumer_wait(state);
    scratch(context).works[taken % kWorkTiles].check(taken / kWorkTiles % 2);
    context.current->work = scratch(context).works + taken++ % kWorkTiles;
    Tile const corner = own_corner(*context.current);
    auto& staging = scratch(context).warps[own_warp()];
    cp_async_wait<0>();  // a tile with no epilogue left its copies, which could land after these
    __syncwarp();
    fetch_rows(*context.call, corner, staging);
    fetch_scales(*context.call, corner, staging);  // which commits both
    context.current->column_roots = staging.column_roots;
    Policy::template multiply<Cluster>(context.params<Policy>(), *context.current, feed, result);
  }

  TSR_DEVICE void mma_tail(MainloopPipeline, PipelineState, int) {}
};

// Hands each warp's 16 rows to the visitor tree. CUTLASS's own epilogue stores by TMA, which needs
// rows of the result to be 16-byte aligned; this one takes any strides and any `out`.
template <class Policy, int Widest, class Tree>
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
  using TensorStorage = Scratch<Policy, Widest>;

  Context const& context;

  TSR_DEVICE Epilogue(Context const& context, TensorStorage&) : context(context) {}

  template <class Problem, class Block, class Coord, class Accumulator, class Mma>
  TSR_DEVICE auto store(LoadPipeline, LoadPipelineState loads, StorePipeline,
                        StorePipelineState stores, Problem, Block, Coord, Accumulator const& sums,
                        Mma, int, TensorStorage& shared, int) {
    CurrentWork const& current = *context.current;
    constexpr int kAcross = Policy::kCheckpoints ? 2 : 1;  // the split engine stays within a tile
    finish_strips<Tree, Policy::kCheckpoints, 1, kAcross, Widest / kStepColumns>(
        *context.call, own_corner(current), warp_uniform(current.work->width) / kStepColumns,
        shared.warps[own_warp()], [&](int, int block, int i) { return sums(block * 4 + i); },
        [&](int strip) { return current.squares[strip]; });
    return make_tuple(loads, stores);
  }

  // Nothing is loaded or stored by TMA, which leaves the other spare warp free.
  static TSR_DEVICE void prefetch_tma_descriptors(Context const&) {}
  TSR_DEVICE bool is_producer_load_needed() const { return true; }
  template <class... Unused>
  TSR_DEVICE LoadPipelineState load(Unused&&...) {
    return {};
  }
  template <class... Unused>
  TSR_DEVICE void load_tail(Unused&&...) {
    Policy::run_spare_warp(context.params<Policy>(), 1,
                           *static_cast<TensorStorage*>(context.scratch));
  }
  template <class... Unused>
  TSR_DEVICE void store_tail(Unused&&...) {}
};

template <class Kernel, class Policy>
TSR_DEVICE void run(typename Policy::Params const& params, Maps const& maps) {
  extern __shared__ __align__(1024) char memory[];
  CurrentWork current = {};
  auto& shared = *reinterpret_cast<typename Kernel::SharedStorage*>(memory);
  if (threadIdx.x < kWorkTiles) shared.tensors.epilogue.works[threadIdx.x].init();
  Context const context{&params, &maps, &current, &shared.tensors.epilogue};
  uint32_t const stage_bytes = (kTile + Policy::least_width(params)) * kRowBytes;
  typename Kernel::Params const emitted{cutlass::gemm::GemmUniversalMode::kBatched,
                                        {params.m, params.n, params.k, params.batch.size},
                                        {context, stage_bytes},
                                        context,
                                        {},
                                        context};
  Kernel()(emitted, memory);
}

}  // namespace tsr::sm90

template <int Stages, class Cluster, class Schedule>
struct cutlass::gemm::kernel::detail::HasAuxiliaryLoad<
    cutlass::gemm::MainloopSm90TmaGmmaWarpSpecialized<Stages, Cluster, Schedule>>
    : cute::true_type {};

template <class A, class LayoutA, int AlignA, class B, class LayoutB, int AlignB, class Block,
          class Cluster, class Stages, class Policy>
struct cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, A, LayoutA, AlignA, B, LayoutB, AlignB,
    float, Block, Cluster, Stages, tsr::sm90::MainloopTag<Policy>> {
  using CollectiveOp = tsr::sm90::Mainloop<
      Policy, typename CollectiveBuilder<arch::Sm90, arch::OpClassTensorOp, A, LayoutA, AlignA, B,
                                         LayoutB, AlignB, float, Block, Cluster, Stages,
                                         KernelTmaWarpSpecializedCooperative>::CollectiveOp>;
};

template <class Block, class Cluster, class Tile, class Compute, class C, class LayoutC, int AlignC,
          class D, class LayoutD, int AlignD, class Policy, class Tree>
struct cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Block, Cluster, Tile, float, Compute, C,
    LayoutC, AlignC, D, LayoutD, AlignD, tsr::sm90::EpilogueTag<Policy>, Tree> {
  using CollectiveOp = tsr::sm90::Epilogue<Policy, cute::size<1>(Block{}), Tree>;
};

template <class Policy, class Block, class Cluster, uint32_t Stages>
struct cutlass::gemm::kernel::detail::TileSchedulerSelector<
    tsr::sm90::SchedulerTag<Policy>, cutlass::arch::Sm90, Block, Cluster, Stages> {
  using Scheduler = tsr::sm90::Scheduler<Policy, Block, Cluster>;
};
