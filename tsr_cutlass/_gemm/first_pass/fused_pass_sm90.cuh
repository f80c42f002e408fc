// The first pass with fused conversion, for a long A that is used only a few times. It reads A in
// place, and rounds it in registers as the cast would have. B comes from the cast.
#pragma once

#include "pipeline_store.cuh"
#include "split_k.cuh"
#include "fused_pass_sums.cuh"
#include "sums.cuh"

namespace tsr::fused_pass {

template <int Width>
struct alignas(1024) Stage {
  float a[kTile * kPipelineDepth];
  __half b[Width * kPipelineDepth];
};

template <int Width, int Slots>
struct Kernel {
  static constexpr int kPanels = Width / kTile, kThreads = 32 * kMultipliers;
  static constexpr int kStored = kTile / 2;  // columns at a time. More would spill
  using State = PipelineState<Slots>;

  struct SharedStorage : Pipeline<Stage<Width>, Slots, true> {
    alignas(128) uint2 stats[Slots][kPipelineDepth][2];  // B's, for two panels
    alignas(16) float roots[kMultipliers][Width];        // of its columns
    summing::Scratch spare;
  };

  // Starts one step, and returns once the one before it has ended. The long product goes last,
  // since a warp issues a wgmma only once the one before it has begun.
  static TSR_DEVICE void take_step(SharedStorage const& shared, Summed<Width>& x, Converted& a,
                                   Converted& before, int slot, int step) {
    using namespace cute::SM90::GMMA;
    using Mma = std::conditional_t<Width == kTile, MMA_64x128x16_F32F16F16_RS<Major::K, Major::K>,
                                   MMA_64x256x16_F32F16F16_RS<Major::K, Major::K>>;
    using Weigh = MMA_64x8x16_F32BF16BF16_RS<Major::K, Major::MN>;
    // Descriptors count in 16 bytes. B has lines of 64 bytes, swizzled. The statistics have none.
    constexpr uint64_t kOfB = 2ull << 62 | 32ull << 32, kOfStats = 8ull << 32 | 8 << 16;
    unsigned const b = descriptor_start(shared.stages[0].b) +
                       slot * unsigned(sizeof(Stage<Width>) / 16) + 2 * step;
    unsigned const stats =
        descriptor_start(shared.stats) + slot * kPipelineDepth + step * kMmaDepth;
    fence(x.sums), fence(x.weighted), fence(a.values), fence(a.squares);
    cute::warpgroup_arrive();
    wgmma<Weigh>(x.weighted, a.squares, kOfStats | stats, true);
    wgmma<Mma>(x.sums, a.values, kOfB | b, true);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    fence(before.values), fence(before.squares);
  }

  // While one step is on the Tensor Cores, the next one of A is converted and a third is read.
  template <bool AlongK>
  static TSR_DEVICE void sum_item(FusedPassParams const& params, SharedStorage& shared, State& at,
                                  int stages, Dither dither, Row (&rows)[2], Summed<Width>& x) {
    static_assert(kSteps == 2);
    unsigned const first = SharedStorage::template first_of_a<AlongK>();
    Converted even, odd;
    float values[kSteps][8];
    auto read = [&](int slot, int step) {
      shared.template read_a<AlongK>(params.a, first, slot, step, values[step]);
    };
    // cp.async writes the statistics through the generic proxy, and wgmma reads them through the
    // async one. So each wait for a stage is followed by a proxy fence.
    cutlass::arch::fence_view_async_shared();
    read(at.slot, 0), read(at.slot, 1);
    convert(values[0], dither, rows, even);
    // The two warpgroups stagger their checkpoints, so that one of them keeps the Tensor Cores
    // busy.
    int depth = own_thread() < kThreads / 2 ? params.early_segment : params.segment;
#pragma unroll 1
    for (depth = warp_uniform(depth); stages > 0; depth = params.segment) {
      int held = -1;  // the slot that the last step reads
#pragma unroll 1
      do {
        State const next = --stages > 0 ? at.next() : at;
        take_step(shared, x, even, odd, at.slot, 0);
        if (held >= 0) shared.release(held);
        shared.loaded[next.slot].wait(next.phase);
        cutlass::arch::fence_view_async_shared();
        read(next.slot, 0), convert(values[1], dither, rows, odd);
        take_step(shared, x, odd, even, at.slot, 1);
        held = at.slot, at = at.next();
        if (stages == 0) break;
        read(next.slot, 1), convert(values[0], dither, rows, even);
      } while ((depth -= kPipelineDepth) > 0);
      cute::warpgroup_wait<0>();
      fence(x.sums), fence(x.weighted), fence(odd.values), fence(odd.squares);
      shared.release(held);
      x.take_checkpoint();
    }
  }

  // Returns whether this warp was the last to finish its slice, and so has the sums of all of K.
  static TSR_DEVICE bool add_slices(FusedPassParams const& params, Item const& item, Row (&rows)[2],
                                    Summed<Width>& x) {
    constexpr int kQuads = Width / 8 + kHeaderQuads;
    static_assert(kHeaderQuads == 3);
    int const block =
        (item.at.batch * params.tiles_down + item.at.row / kTile) * blocks_of(params.n, Width) +
        item.at.column / Width;
    auto slot = [&](int slice) {
      return Slot<kThreads>(params.split_k, (int64_t(block) * params.slices + slice) * kQuads);
    };
    float const seen[] = {rows[0].top, rows[1].top, __int_as_float(rows[0].tiny),
                          __int_as_float(rows[1].tiny)};
    Slot<kThreads> const own = slot(item.slice);
    own.template store<4>(seen), own.template store<4>(x.weighted, 1, 1),
        own.template store<4>(x.checkpoints, 1, 2);
    own.template store<Width / 2>(x.sums, Width / 8, kHeaderQuads);
    if (!arrives_last<kThreads>(params.split_k, block)) return false;
    x = {}, rows[0].tiny = rows[1].tiny = 0;
#pragma unroll 1
    for (int slice = 0; slice < params.slices; ++slice) {
      Slot<kThreads> const one = slot(slice);
      one.template load<4>([&](int i, float y) {
        if (i < 2) rows[i].top = maximum(rows[i].top, y);
        if (i >= 2) rows[i - 2].tiny += __float_as_int(y);
      });
      one.template load<4>([&](int i, float y) { x.weighted[i] += y; }, 1, 1);
      one.template load<4>([&](int i, float y) { x.checkpoints[i] += y; }, 1, 2);
      one.template load<Width / 2>([&](int i, float y) { x.sums[i] += y; }, Width / 8,
                                   kHeaderQuads);
      if (slice > 0) x.take_checkpoint(params.total_weight);
    }
    return true;
  }

  // Where this warp's sums for the block's tile number `p` go. Null past the edge.
  static TSR_DEVICE Chunk* chunk_of(FusedPassParams const& params, Item const& item, int p) {
    int const down = item.at.row / kTile, across = item.at.column / kTile + p;
    if (p >= kPanels || across >= params.tiles_across) return nullptr;
    Tile const tile = {item.at.batch, params.transposed ? across : down,
                       params.transposed ? down : across};
    auto* const chunks = reinterpret_cast<Chunk*>(params.summing.sums.data);
    return chunks + int64_t(index_of(params.summing, tile)) * kMultipliers + own_thread() / 32;
  }

  static TSR_DEVICE void finish(FusedPassParams const& params, Item const& item,
                                float const (&all_roots)[Width], Row const (&rows)[2],
                                Summed<Width>& x) {
    Operand const &a = fused_of(params), &b = cast_of(params);
    int const own_panel = own_lane() / 2 % 2;  // as bound_terms has it
    int const panel = panel_of(params, a, item.at.batch, item.at.row / kTile);
    int const across = min(item.at.column / kTile + own_panel, b.panels - 1);
    float const unit = a.units[panel], unit_b = b.units[panel_of(params, b, item.at.batch, across)];
    bool const some_share = a.infos[panel].commonest > 1;
    Seen const seen(a.infos[panel], rows);
    if (item.at.column == 0) record_rows(params, panel, seen);
    Chunk const terms = bound_terms(params, x, seen, unit, some_share);
    if (Chunk* const chunk = chunk_of(params, item, own_panel);
        chunk && own_lane() == 2 * own_panel)
      *chunk = terms;

    float const own_factor = power_of_two(norm_exponent(params.alpha, unit, unit_b, false));
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      float const factor = __shfl_sync(kWholeWarp, own_factor, 2 * p);
      float chains[2] = {};
#pragma unroll
      for (int column = p * kTile; column < (p + 1) * kTile; column += kStored) {
        auto& sums = reinterpret_cast<float (&)[kStored / 2]>(x.sums[column / 2]);
        float const* const roots = all_roots + column + own_lane() % 4 * 2;
#pragma unroll
        for (int i = 0; i < kStored / 2; ++i) {
          float const root = seen.roots[row_in_pair(i)] * roots[i / 4 * 8 + i % 2];
          sums[i] = sums[i] * root * root;
        }
        Item part = item;
        part.at.column += column;
        part.to += column * params.to.column_stride, part.c += column * params.c.column_stride;
        store_result<2>(params, part, sums, [alpha = float(params.alpha)](int) { return alpha; });
#pragma unroll
        for (int i = 0; i < kStored / 2; ++i) {
          float const scaled = sums[i] * factor;
          chains[i % 2] = fmaf(scaled, scaled, chains[i % 2]);
        }
      }
      float const squares = warp_sum(chains[0] + chains[1]);
      if (Chunk* const chunk = chunk_of(params, item, p); chunk && own_lane() == 2 * p)
        chunk->sums[kResultSquares] = squares;
    }
  }

  static TSR_DEVICE void multiply(FusedPassParams const& params, SharedStorage& shared) {
    shared.for_each_item(
        params, shared.loaded, own_thread() / 32, [&](Item const& item, int stages, State& at) {
          Operand const &a = fused_of(params), &b = cast_of(params);
          PanelInfo const& info = a.infos[panel_of(params, a, item.at.batch, item.at.row / kTile)];
          int const row = own_thread() / 4 * 2, lane = own_lane();
          Row rows[] = {Row(info.rows[row]), Row(info.rows[row + 1])};
          Dither const dither(info, item.slice * params.slice_depth);
          __syncwarp();
#pragma unroll
          for (int p = 0; p < kPanels; ++p) {
            int const across = item.at.column / kTile + p;
            int64_t const panel = panel_of(params, b, item.at.batch, min(across, b.panels - 1));
            cp_async<16>(shared.roots[own_thread() / 32] + p * kTile + 4 * lane,
                         b.roots + panel * kTile + 4 * lane, across < b.panels);
          }
          cp_async_commit();
          Summed<Width> x;
          is_along_k(params.a) ? sum_item<true>(params, shared, at, stages, dither, rows, x)
                               : sum_item<false>(params, shared, at, stages, dither, rows, x);
          cp_async_wait<0>();
          __syncwarp();
          if (params.slices == 1 || add_slices(params, item, rows, x))
            finish(params, item, shared.roots[own_thread() / 32], rows, x);
        });
  }

  static TSR_DEVICE void load(FusedPassParams const& params, Maps const& maps,
                              SharedStorage& shared) {
    Operand const& b = cast_of(params);
    int const lane = own_lane();
    shared.template load<1, false>(params, maps, [&](Tile corner) {
      int const first = corner.column / kTile;
      uint2 const* const stats = stats_of(b, panel_of(params, b, corner.batch, first), params.k);
      int const apart = kPanels > 1 && first + 1 < b.panels ? stats_pitch(params.k) : 0;
      return [&, stats, apart](int slot, int k) {
        uint2 const* const own = stats + min(k + lane, params.k - 1);
        cp_async<8>(shared.stats[slot][lane], own, k + lane < params.k);
        cp_async<8>(shared.stats[slot][lane] + 1, own + apart, k + lane < params.k);
      };
    });
  }

  static TSR_DEVICE void run(FusedPassParams const& params, Maps const& maps) {
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<SharedStorage*>(memory);
    int const warp = warp_uniform(own_thread() / 32);
    shared.begin(params, maps);
    if (warp < kMultipliers) {
      pdl_launch_dependents();  // only now, since scoring reads the cast before its pdl_wait
      cutlass::arch::warpgroup_reg_alloc<224>();
      return multiply(params, shared);
    }
    cutlass::arch::warpgroup_reg_dealloc<56>();
    if (warp == kLoader) load(params, maps, shared);
    if (warp == kLoader - 1) summing::summarise_panels(params.summing, blockIdx.x, gridDim.x);
    if (warp == kLoader - 2)
      summing::compare_keys(params.summing, blockIdx.x, gridDim.x, shared.spare);
  }
};

}  // namespace tsr::fused_pass
