// Attention's main loop, for the forward pass and for each gradient: see the table in weights.cuh.
//
// A warpgroup keeps one tile of rows in shared memory, and walks the tiles of the other side. For
// each, it multiplies to get the scores, turns those into weights, and adds the weighted rows to
// its totals. Each gradient has a pass of its own, so no sum crosses blocks and bits repeat.
//
// The kernel is persistent. One thread takes work from a counter, and loads for all the others.
#pragma once

#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/arch/reg_reconfig.h"
#include "stages.cuh"
#include "weights.cuh"

namespace tsr::attention {

using Element = std::conditional_t<kParts == 2, cute::half_t, cute::bfloat16_t>;
using cute::SM90::GMMA::Major;
using cutlass::arch::ClusterBarrier;
using cutlass::arch::ClusterTransactionBarrier;

struct alignas(1024) Parts {
  uint8_t bytes[kTileBytes];
};

// wgmma's descriptors of a tile, whose groups of eight rows are 1024 bytes apart. Their base is
// hidden from the compiler, or it would keep each of them in a register.
struct Descriptors {
  unsigned base;

  TSR_DEVICE Descriptors(Parts const& tile)
      : base(warp_uniform(opaque(descriptor_start(&tile) | kChunkBytes / 16 << 16))) {}

  TSR_DEVICE uint64_t at(int offset) const {
    constexpr uint64_t kSwizzle128 = 1 << 30;
    return (kSwizzle128 | 1024 / 16) << 32 | base + offset / 16;
  }
};

// Calls `multiply(a, b, adds)` on each pair of parts that matters. The small products go first,
// since each addition to a large sum truncates.
template <class Multiply>
TSR_DEVICE void for_pairs_of_parts(Multiply multiply) {
#pragma unroll
  for (int order = kParts - 1; order >= 0; --order) {
#pragma unroll
    for (int a = 0; a <= order; ++a) multiply(a, order - a, order < kParts - 1 || a > 0);
  }
}

// Starts own * other', over the channels. With `Swapped`, its bits are those of the transpose.
template <bool Swapped>
TSR_DEVICE void multiply_rows(Scores& sums, Descriptors own, Descriptors other) {
  using Shape = cute::Shape<cute::_64, cute::Int<kTile>, cute::_16>;
  using Mma = decltype(cute::SM90::GMMA::ss_op_selector<Element, Element, float, Shape>());
  cute::warpgroup_arrive();
  for_pairs_of_parts([&](int a, int b, bool adds) {
#pragma unroll
    for (int k = 0; k < kWidth / 16; ++k) {
      int const offset = k / 4 * kChunkBytes + k % 4 * 32;
      call_on_sums<Mma>(sums, own.at((Swapped ? b : a) * kPartBytes + offset),
                        other.at((Swapped ? a : b) * kPartBytes + offset), adds || k,
                        std::make_integer_sequence<int, 32>{});
    }
  });
  cute::warpgroup_commit_batch();
}

// Starts weights * other, over the other's rows.
TSR_DEVICE void multiply_weights(float (&sums)[kWidth / 2], Weights& weights, Descriptors other) {
  using Shape = cute::Shape<cute::_64, cute::Int<kWidth>, cute::_16>;
  using Mma = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, float, Shape, Major::K,
                                                        Major::MN>());
  fence(weights.parts);
  cute::warpgroup_arrive();
  for_pairs_of_parts([&](int a, int b, bool adds) {
#pragma unroll
    for (int k = 0; k < kTile / 16; ++k) {
      wgmma<Mma>(sums, weights.parts[k][a], other.at(b * kPartBytes + k * 16 * 128), adds || k);
    }
  });
  cute::warpgroup_commit_batch();
}

// A step takes two slots of the pipeline. The first holds the tile that only the step's first
// product reads, and the second the tile that the weights multiply, with its Rows.
template <Pass ThePass, int Slots>
struct Attend {
  static constexpr bool kByKeys = Weigher<ThePass>::kByKeys;
  static constexpr bool kHasSlopes = Weigher<ThePass>::kHasSlopes;
  static constexpr int kRowsStages = (Slots + 1) / 2;
  static constexpr int kTurnBarriers = 1;  // and the next

  struct Work {
    int head, tile;         // the first warpgroup's rows
    int first_step, steps;  // the other side's tiles. None means that the kernel ends
  };

  struct SharedStorage {
    Parts own[kWarpgroups][1 + kHasSlopes], slots[Slots];
    Rows rows[kRowsStages];
    ClusterTransactionBarrier full[Slots], own_full[kWarpgroups];
    ClusterBarrier empty[Slots], own_empty[kWarpgroups];
    Work works[kWarpgroups];
  };

  // Work goes by bands of heads whose operands fit L2, and within a band the longest comes first.
  static TSR_DEVICE Work work_of(AttendParams const& p, int item, int blocks) {
    int const first_head = item / (p.band * blocks) * p.band, rest = item - first_head * blocks;
    int const heads = min(p.band, p.heads - first_head), block = rest / heads;
    int const tile = (kByKeys ? block : blocks - 1 - block) * kWarpgroups;
    int first = 0, end = blocks_of(p.sides[!kByKeys].length, kTile);
    if (p.is_causal && kByKeys) first = min(tile, end - 1);
    if (p.is_causal && !kByKeys) end = min(end, tile + kWarpgroups);
    return {first_head + rest % heads, tile, first, end - first};
  }

  static TSR_DEVICE void copy(void* to, void const* from, int bytes, ClusterBarrier const& full) {
    cute::SM90_BULK_COPY_G2S::copy(from, (uint64_t*)&full, to, bytes);
  }

  static TSR_DEVICE void load(AttendParams const& p, SharedStorage& shared) {
    Side const &own = p.sides[kByKeys], &other = p.sides[!kByKeys];
    int const blocks = blocks_of(own.length, kTile * kWarpgroups);
    PipelineState<Slots> write{0, 1};
    PipelineState<kRowsStages> rows;
    unsigned own_phase = 1;

    auto fill_slot = [&](int operand, int head, int tile, int more_bytes) -> auto& {
      auto& full = shared.full[write.slot];
      shared.empty[write.slot].wait(write.phase);
      full.arrive_and_expect_tx(kTileBytes + more_bytes);
      copy(shared.slots + write.slot, parts_of(other, operand, head, tile), kTileBytes, full);
      write = write.next();
      return full;
    };
    auto hand_out = [&](Work const& work) {
#pragma unroll 1
      for (int group = 0; group < kWarpgroups; ++group) {
        shared.own_empty[group].wait(own_phase);
        shared.works[group] = work;
        shared.own_full[group].arrive_and_expect_tx(work.steps ? sizeof shared.own[0] : 0);
        for (int operand = 0; operand <= kHasSlopes && work.steps; ++operand) {
          copy(&shared.own[group][operand], parts_of(own, operand, work.head, work.tile + group),
               kTileBytes, shared.own_full[group]);
        }
      }
      own_phase ^= 1;
    };

    for (int item = blockIdx.x; item < p.heads * blocks; item = gridDim.x + atomicAdd(p.taken, 1)) {
      Work const work = work_of(p, item, blocks);
      if (!is_own(p, work.head)) continue;
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step, rows = rows.next()) {
        constexpr int kBytes = kByKeys ? sizeof(Rows) : sizeof Rows::units;
        int const tile = work.first_step + step;
        fill_slot(kHasSlopes, work.head, tile, 0);
        if (step == 0) hand_out(work);
        // This slot was free only once every warp had finished with that stage of `rows`.
        auto& full = fill_slot(!kHasSlopes, work.head, tile, kBytes);
        copy(shared.rows + rows.slot, &rows_of(other, work.head, tile), kBytes, full);
      }
    }
    hand_out({});
  }

  // Two warpgroups take turns on the Tensor Cores, so that one multiplies while the other weighs.
  static TSR_DEVICE void take_turn(int group) {
    if (kWarpgroups > 1) barrier_sync<256>(kTurnBarriers + group);
  }
  static TSR_DEVICE void pass_turn(int group) {
    if (kWarpgroups > 1) barrier_arrive<256>(kTurnBarriers + 1 - group);
  }

  static TSR_DEVICE void compute(AttendParams const& p, SharedStorage& shared, int group) {
    PipelineState<Slots> read;
    PipelineState<kRowsStages> rows;
    Parts const(&own)[1 + kHasSlopes] = shared.own[group];
    if (group) pass_turn(group);
    for (unsigned own_phase = 0;; own_phase ^= 1) {
      shared.own_full[group].wait(own_phase);
      Work const& work = shared.works[group];
      int tile = warp_uniform(work.first_step);
      int const end = tile + warp_uniform(work.steps);
      if (tile == end) break;
      int const row = (work.tile + group) * kTile + threadIdx.x % 128 / 32 * 16 + own_lane() / 4;
      Weigher<ThePass> weigher(p, warp_uniform(work.head), row);
      float totals[kWidth / 2] = {};
      Scores s, slopes, bias;
      Weights weights;
      int weighted_slot;

      // One turn: it adds the last step's weighted rows, and takes the next step's products. Each
      // step's sum leaves the Tensor Cores and is added in FP32, since they truncate.
      auto turn = [&](auto adds, auto begins) {
        constexpr bool kOverlaps = adds && begins && kParts == 2;  // three parts leave no registers
        float sums[kWidth / 2];
        Scores first;
        int const first_slot = read.slot;
        auto start_first = [&] {
          multiply_rows<kByKeys>(first, own[kHasSlopes], shared.slots[first_slot]);
          if (!kHasSlopes) pass_turn(group);
        };
        if (begins) shared.full[first_slot].wait(read.phase), read = read.next();
        take_turn(group);
        if (adds) {
          multiply_weights(sums, weights, shared.slots[weighted_slot]);
          if (kOverlaps) start_first();
          if (!begins) pass_turn(group);
          cute::warpgroup_wait<kOverlaps>();
          fence(sums), fence(weights.parts);
          arrive_as_warp(shared.empty[weighted_slot]);
#pragma unroll
          for (int i = 0; i < kWidth / 2; ++i) {
            totals[i] = fmaf(sums[i], weights.factors[row_in_pair(i)], totals[i]);
          }
          fence(totals);
        }
        if (!begins) return;
        if (!kOverlaps) start_first();
        weighted_slot = read.slot;
        shared.full[weighted_slot].wait(read.phase), read = read.next();
        [[maybe_unused]] Scores second;
        if constexpr (kHasSlopes) {
          multiply_rows<kByKeys>(second, own[0], shared.slots[weighted_slot]);
          pass_turn(group);
        }
        weigher.fetch_bias(bias, tile);
        cute::warpgroup_wait<kHasSlopes>();
        arrive_as_warp(shared.empty[first_slot]);
        cute::warpgroup_wait<0>();
        fence(first), memcpy(kHasSlopes ? slopes : s, first, sizeof s);
        if constexpr (kHasSlopes) fence(second), memcpy(s, second, sizeof s);
      };

      turn(std::false_type(), std::true_type());
      while (true) {
        bool const is_last = tile + 1 == end;
        if (is_last) arrive_as_warp(shared.own_empty[group]);
        weigher.weigh(s, slopes, bias, shared.rows[rows.slot], tile++, totals, weights);
        rows = rows.next();
        if (is_last) break;
        turn(std::true_type(), std::true_type());
      }
      turn(std::true_type(), std::false_type());
      weigher.store(totals);
    }
    if (!group) take_turn(group);
  }

  static TSR_DEVICE void run(AttendParams const& p) {
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<SharedStorage*>(memory);
    int const group = warp_uniform(threadIdx.x / 128);
    if (threadIdx.x == 0) {
      for (auto& barrier : shared.full) barrier.init(1);
      for (auto& barrier : shared.own_full) barrier.init(1);
      for (auto& barrier : shared.empty) barrier.init(4 * kWarpgroups * kArrivingLanes);
      for (auto& barrier : shared.own_empty) barrier.init(4 * kArrivingLanes);
      cutlass::arch::fence_barrier_init();
    }
    __syncthreads();
    begin_kernel();
    if (!has_work(p)) return;
    if (group < kWarpgroups) {
      if (kWarpgroups > 1) cutlass::arch::warpgroup_reg_alloc<232>();
      compute(p, shared, group);
    } else {
      if (kWarpgroups > 1) cutlass::arch::warpgroup_reg_dealloc<40>();
      if (threadIdx.x == 128 * kWarpgroups) load(p, shared);
    }
  }
};

}  // namespace tsr::attention
