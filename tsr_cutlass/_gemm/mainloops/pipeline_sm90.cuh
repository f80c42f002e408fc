// Hopper's warp-specialised TMA pipeline for FP32 operands that are read in place.
//
// A work item is kTile x Width of the result, or half of those rows, over one slice of K. One warp,
// the loader, fills the stages. Eight warps, the multipliers, each convert 16 rows of A in
// registers and multiply them. The loader runs ahead into the next item, so one item's stores hide
// the next one's loads.
#pragma once

#include "cute/arch/copy_sm90_tma.hpp"
#include "cutlass/arch/reg_reconfig.h"
#include "element_types.cuh"
#include "raw.cuh"
#include "stages.cuh"
#include "wgmma.cuh"

namespace tsr::pipeline {

constexpr int kMultipliers = 8, kLoader = kPipelineThreads / 32 - 1;            // warps
constexpr int kSteps = kPipelineDepth / kMmaDepth, kRuns = kPipelineDepth / 8;  // of a stage

// Values lie in lines of 128 bytes. Along K, a line is a row. Across K, it is one k of a box of 32
// rows. The lines are in TMA's swizzle, except B's across K, which are read a line at a time.
constexpr int kLine = kLineBytes / 4, kBoxBytes = kLine * kLineBytes;
static_assert(kPipelineDepth == kLine);

// A narrow type has shorter lines, and TMA a narrower swizzle for them.
TSR_DEVICE unsigned line_bytes(Matrix const& x) {
  unsigned bytes = kLineBytes;
  if constexpr (kAnyType) with_real_type(x.dtype, [&](auto type) { bytes = kLine * sizeof type; });
  return bytes;
}

// Eight values of any type from one operand's stage. Value i lies `further(i)` from `first`, in
// rows and along K. Those share no bit with the first's, so their places combine by XOR.
template <bool AlongK, bool Swizzles, class Further>
TSR_DEVICE void read_any_type(Matrix const& x, void const* stage, float (&values)[8], uint2 first,
                              Further further) {
  with_real_type(x.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (sizeof(T) > sizeof(float)) __builtin_unreachable();
    auto place = [](uint2 at) -> unsigned {
      unsigned const line = AlongK ? at.x : at.x / kLine * kLine + at.y;
      unsigned const bytes = (line * kLine + (AlongK ? at.y : at.x % kLine)) * sizeof(T);
      return Swizzles ? bytes ^ (bytes >> 3 & (kLine * sizeof(T) - 16)) : bytes;
    };
    unsigned const own = opaque(place(first));
#pragma unroll
    for (unsigned i = 0; i < 8; ++i) {
      char const* const at = static_cast<char const*>(stage) + (own ^ place(further(i)));
      values[i] = as_float32(*reinterpret_cast<T const*>(at));
    }
  });
}

struct Maps {
  cute::TmaDescriptor a, b;
};

// One block of the result over one slice of K.
struct Item {
  Tile at;
  int slice;
  int stages;     // none, after the last item
  int tile;       // its index
  int64_t to, c;  // the block's offsets
};

struct NothingMore {
  TSR_DEVICE auto operator()(Tile) const {
    return [](int, int) {};
  }
};

// `Stage` has the arrays `a` and `b`, at multiples of 1024 bytes. With `HasMore`, the loader also
// copies extra data for each stage, by cp.async. Only a `Listed` pipeline can walk a list of tiles:
// that code slows the loader, which bounds the kernel where K is short.
template <class Stage, int Slots, bool HasMore = false, bool Listed = false>
struct Pipeline {
  static constexpr int kWidth = std::extent_v<decltype(Stage::b)> / kPipelineDepth, kItems = 16;
  static_assert(kItems >= Slots + 2, "the loader is at most a pipeline ahead of an item's stores");

  Stage stages[Slots];
  cutlass::arch::ClusterTransactionBarrier loaded[Slots];
  cutlass::arch::ClusterBarrier free[Slots];
  Item items[kItems];
  bool is_end[Slots];

  static TSR_DEVICE bool has_list(PipelineParams const& params) {
    return Listed && params.list.length;
  }

  static TSR_DEVICE int height_of(PipelineParams const& params) {
    if (kWidth >= kTile) return kTile;
    if (!has_list(params)) return params.height;
    bool const halves_fit = *params.list.length * params.slices * 2 * (kTile / kWidth) <= gridDim.x;
    return halves_fit ? kTile / 2 : kTile;
  }

  static TSR_DEVICE bool copies(PipelineParams const& params) {
    return HasMore || !params.mapped[0] || !params.mapped[1];
  }

  // Initialises the barriers. A kernel with a list of tiles has already called pdl_wait.
  TSR_DEVICE void begin(PipelineParams const& params, Maps const& maps) {
    if (threadIdx.x < Slots) {
      loaded[threadIdx.x].init(copies(params) ? 1 + 32 : 1);
      free[threadIdx.x].init(kMultipliers * kArrivingLanes);
      cutlass::arch::fence_barrier_init();
    }
    if (threadIdx.x / 32 == kLoader) {
      if (params.mapped[0]) cute::prefetch_tma_descriptor(&maps.a);
      if (params.mapped[1]) cute::prefetch_tma_descriptor(&maps.b);
    }
    __syncthreads();
    // The loader can work out its first item before it must wait.
    if (threadIdx.x / 32 != kLoader) pdl_wait();
  }

  // Copies a misaligned operand, which TMA cannot read, one value at a time.
  template <bool Roomy>
  static TSR_DEVICE void copy(PipelineParams const& params, Matrix const& x, float* to, int boxes,
                              int batch, int row, int rows, int k, bool swizzles) {
    // A lane takes four values of every fourth line, so that four copies share an address.
    unsigned const lane = opaque(threadIdx.x) % 32u, own_line = lane / 8 * 2, own_value = lane % 8;
    bool const along = is_along_k(x);
    int64_t const pitch = along ? x.row_stride : x.column_stride;
    float const* const corner =
        address<float const>(x, params.batch, opaque(batch), opaque(row), k) + own_line * pitch +
        own_value;
#pragma unroll 1
    for (int box = 0; box < boxes; ++box) {
      int const rows_left = rows - row - box * kLine, depth_left = params.k - k;
      int const length = (along ? depth_left : rows_left) - own_value;
      int const lines = (along ? rows_left : depth_left) - own_line;
      float const* from = corner + box * kLine * x.row_stride;
      unsigned first =
          __cvta_generic_to_shared(to) + box * kBoxBytes +
          (swizzles ? swizzle_128b(own_line, own_value) : own_line * kLineBytes + 4 * own_value);
      auto copy_eight_lines = [&](int eight, bool whole) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          int const line = i / 4, value = i % 4 * 8;
          unsigned const place = first ^ line * (kLineBytes + 16 * swizzles) ^ 4 * value;
          int const count = whole ? kLine : eight + line < lines ? length : 0;
          cp_async_if_less<4>(place + eight * kLineBytes, from + line * pitch + value, value,
                              count);
        }
        from += 8 * pitch;
      };
      if (Roomy && min(rows_left, depth_left) >= kLine) {
#pragma unroll
        for (int eight = 0; eight < kLine; eight += 8) copy_eight_lines(eight, true);
      } else {
#pragma unroll 1
        for (int eight = 0; eight < kLine; eight += 8) copy_eight_lines(eight, false);
      }
    }
  }

  // Starts one operand's TMA loads. A kernel with a list picks its block size on the GPU, so its
  // tensor maps come `in_boxes` of kLine rows.
  TSR_DEVICE void fetch(cute::TmaDescriptor const& map, Matrix const& x, int slot, void* to,
                        int rows, int matrix, int row, int k, bool in_boxes) {
    constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    auto* const barrier = reinterpret_cast<uint64_t*>(loaded + slot);
    bool const along = is_along_k(x);
    if (along && !in_boxes)
      return cute::SM90_TMA_LOAD_3D::copy(&map, barrier, kHint, to, k, row, matrix);
#pragma unroll
    for (int i = 0; i < kTile && i < rows; i += kLine)
      cute::SM90_TMA_LOAD_3D::copy(&map, barrier, kHint, static_cast<char*>(to) + i * line_bytes(x),
                                   along ? k : row + i, along ? row + i : k, matrix);
  }

  TSR_DEVICE void announce(PipelineParams const& params, int slot, unsigned bytes, bool ends) {
    if (threadIdx.x % 32 == 0) is_end[slot] = ends, loaded[slot].arrive_and_expect_tx(bytes);
    if (!copies(params)) return;
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(loaded + slot));
  }

  // The loader's loop. It pads each item with zeros to a multiple of `Granule` stages. `Roomy` says
  // that it has the registers to keep more copies in flight. more(corner)(slot, k) starts a stage's
  // extra copies.
  template <int Granule, bool Roomy, class More = NothingMore>
  TSR_DEVICE void load(PipelineParams const& params, Maps const& maps, More more = {}) {
    int const height = height_of(params), blocks = count_blocks<Listed>(params, height, kWidth);
    unsigned const b_bytes = kAnyType ? kWidth * line_bytes(params.b) : sizeof(Stage::b);
    unsigned const bytes =
        params.mapped[0] * height * line_bytes(params.a) + params.mapped[1] * b_bytes;
    bool const leads = threadIdx.x % 32 == 0;
    PipelineState<Slots> at;
    unsigned taken = 0;
    for (int work_id = blockIdx.x; work_id < blocks * params.slices; work_id += gridDim.x) {
      int const slice = work_id / blocks;
      Tile tile = block_at<Listed>(params, work_id - slice * blocks, height, kWidth);
      tile.row *= height, tile.column *= kWidth;
      if (is_mirrored(params, tile.row / kTile, tile.column / kTile)) continue;
      if (Listed && (tile.row >= params.m || tile.column >= params.n))
        continue;  // in a tile at the edge
      int k = slice * params.slice_depth;
      int left =
          Granule * blocks_of(min(params.slice_depth, params.k - k), Granule * kPipelineDepth);
      if (leads) {
        auto offset = [&](Matrix const& x) {
          return offset_of(x, params.batch, tile.batch, tile.row, tile.column);
        };
        items[taken % kItems] = {
            tile,
            slice,
            left,
            (tile.batch * params.tiles_down + tile.row / kTile) * params.tiles_across +
                tile.column / kTile,
            offset(params.to) + slice * params.slice_stride,
            params.c.data ? offset(params.c) : 0};
      }
      ++taken;
      int const of_a = batch_offset(params.batch, tile.batch, params.a_matrices);
      int const of_b = batch_offset(params.batch, tile.batch, params.b_matrices);
      auto const copy_more = more(tile);
      pdl_wait();
#pragma unroll 1
      for (; left > 0; --left, k += kPipelineDepth, at = at.next()) {
        Stage& stage = stages[at.slot];
        free[at.slot].wait(at.phase ^ 1);
        if (!params.mapped[0])
          copy<Roomy>(params, params.a, stage.a, height / kLine, tile.batch, tile.row, params.m, k,
                      true);
        if constexpr (sizeof *stage.b == sizeof(float)) {  // a cast is always aligned
          if (!params.mapped[1])
            copy<Roomy>(params, params.b, stage.b, kWidth / kLine, tile.batch, tile.column,
                        params.n, k, is_along_k(params.b));
        }
        copy_more(at.slot, k);
        announce(params, at.slot, bytes, false);
        if (leads) {
          if (params.mapped[1])
            fetch(maps.b, params.b, at.slot, stage.b, kWidth, of_b, tile.column, k,
                  has_list(params));
          if (params.mapped[0])
            fetch(maps.a, params.a, at.slot, stage.a, height, of_a, tile.row, k, has_list(params));
        }
        __syncwarp();
      }
    }
    pdl_wait();
    free[at.slot].wait(at.phase ^ 1);
    if (leads) items[taken % kItems].stages = 0;
    announce(params, at.slot, 0, true);
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  // Where a multiplying thread's first value lies in a stage. Its two rows are adjacent, which
  // keeps its loads wide and free of bank conflicts either way round.
  template <bool AlongK>
  static TSR_DEVICE unsigned first_of_a() {
    unsigned const row = threadIdx.x / 4 * 2, k = threadIdx.x % 4 * 2;
    return AlongK ? swizzle_128b(row, k) : row / kLine * kBoxBytes + swizzle_128b(k, row % kLine);
  }

  // One step of A as an MMA takes it: pairs along K, from the thread's two rows in turn.
  template <bool AlongK>
  TSR_DEVICE void read_a(Matrix const& a, unsigned first, int slot, int step,
                         float (&values)[8]) const {
    if constexpr (kAnyType) {
      uint2 const own = {threadIdx.x / 4 * 2, threadIdx.x % 4 * 2};
      read_any_type<AlongK, true>(a, stages[slot].a, values, own, [&](unsigned i) {
        return uint2{i / 2 % 2, step * kMmaDepth + i / 4 * 8 + i % 2};
      });
    }
#pragma unroll
    for (int i = 0; i < 4 && !kAnyType; ++i) {
      unsigned const k = step * kMmaDepth + i / 2 * 8, second_line = i % 2 * (kLineBytes + 16);
      unsigned const at =
          AlongK ? first ^ second_line ^ 4 * k : (first ^ second_line) + k * kLineBytes;
      auto const [x, y] =
          *reinterpret_cast<float2 const*>(reinterpret_cast<char const*>(stages[slot].a) + at);
      if constexpr (AlongK) {
        values[2 * i] = x, values[2 * i + 1] = y;
      } else {
        values[i / 2 * 4 + i % 2] = x, values[i / 2 * 4 + i % 2 + 2] = y;
      }
    }
  }

  TSR_DEVICE void release(int slot) { arrive_as_warp(free[slot]); }

  // A multiplier's loop. It calls act(item, stages, at) on each item in which the warpgroup has
  // rows, once the first stage is `ready`. `act` must consume and release all of the item's stages.
  template <class Barrier, class Act>
  TSR_DEVICE void for_each_item(PipelineParams const& params, Barrier (&ready)[Slots], int warp,
                                Act act) {
    PipelineState<Slots> at;
    for (unsigned taken = 0;; ++taken) {
      ready[at.slot].wait(at.phase);
      Item const& item = items[taken % kItems];
      int stages = warp_uniform(item.stages);
      if (stages == 0) return;
      if (warp_uniform(warp / 4 * kTile / 2 < min(height_of(params), params.m - item.at.row))) {
        act(item, stages, at);
        continue;
      }
      for (; stages > 0; --stages, at = at.next()) ready[at.slot].wait(at.phase), release(at.slot);
    }
  }
};

}  // namespace tsr::pipeline
