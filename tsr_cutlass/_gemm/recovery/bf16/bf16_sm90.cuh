// The BF16 engine on Hopper.
#pragma once

#include "bf16_columns_sm90.cuh"
#include "cute/algorithm/tuple_algorithms.hpp"
#include "pipeline_store.cuh"

namespace tsr::bf16 {

static_assert(kRunDepth == kMmaDepth && kInnerDepth == 2 * kPipelineDepth);

template <int Width, int Slots, bool Listed>
struct Kernel {
  using SharedStorage = SplittingPipeline<Width, Slots, Listed>;
  using State = PipelineState<Slots>;
  using Sums = float[Width / 2];
  static constexpr auto kK = cute::SM90::GMMA::Major::K;
  using Mma = std::conditional_t<
      Width == 128, cute::SM90::GMMA::MMA_64x128x16_F32BF16BF16_RS<kK, kK>,
      std::conditional_t<Width == 64, cute::SM90::GMMA::MMA_64x64x16_F32BF16BF16_RS<kK, kK>,
                         cute::SM90::GMMA::MMA_64x32x16_F32BF16BF16_RS<kK, kK>>>;

  // The steps that go to the Tensor Cores at once. A narrow block's are too short to go alone.
  static constexpr int kGroup = Width == kTile ? 1 : kSteps, kGroups = kSteps / kGroup;
  using Group = Fragments[kGroup];

  static TSR_DEVICE void start_products(SharedStorage const& shared, Sums (&sums)[kGroup], Group& a,
                                        int slot, int group) {
    bool adds = false;
    auto multiply = [&](int of_a, int of_b) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i)
        wgmma<Mma>(sums[i], a[i][of_a], shared.describe(slot, of_b, group * kGroup + i), adds);
      adds = true;
    };
    fence(sums), fence(a);
    cute::warpgroup_arrive();
    for_small_products(multiply);
    multiply(kHigh, kHigh);
    cute::warpgroup_commit_batch();
  }

  // Sums an item whose first stage is ready, and returns what was found in its operands. While one
  // group of steps is on the Tensor Cores, the next one of A is split.
  template <bool AlongK>
  static TSR_DEVICE unsigned sum_item(PipelineParams const& params, SharedStorage& shared,
                                      State& at, int stages, Scaling scaling, Sums& totals,
                                      Sums& inner) {
    unsigned const first = SharedStorage::template first_of_a<AlongK>();
    unsigned found = 0;
    Group a[2];
    Sums sums[kGroup];
    auto prepare = [&](State stage, int group, Group& parts) {
      float values[kGroup][8];
#pragma unroll
      for (int i = 0; i < kGroup; ++i)
        shared.template read_a<AlongK>(params.a, first, stage.slot, group * kGroup + i, values[i]);
      found |= split(values, parts, scaling);
    };
    prepare(at, 0, a[0]);
    bool begun = false;
#pragma unroll 1
    do {
      stages -= 2;
      cute::for_each(cute::make_seq<2 * kGroups>{}, [&](auto index) {
        constexpr int i = index, group = i % kGroups;
        start_products(shared, sums, a[i % 2], at.slot, group);
        if (i == 0 && begun) compensate(totals, inner, found & kInfinite * shared.kEachConverter);
        if (group == 0) found |= shared.found_in(at.slot);
        if constexpr (group + 1 < kGroups) {
          prepare(at, group + 1, a[(i + 1) % 2]);
        } else if (i < kGroups || stages > 0) {
          shared.converted[at.next().slot].wait(at.next().phase);
          prepare(at.next(), 0, a[(i + 1) % 2]);
        }
        cute::warpgroup_wait<0>();
        fence(sums), fence(a[i % 2]);
        if (group + 1 == kGroups) shared.release(at.slot), at = at.next();
#pragma unroll
        for (int n = 0; n < kGroup * Width / 2; ++n)
          inner[n % (Width / 2)] += sums[n / (Width / 2)][n % (Width / 2)];
        fence(inner);
      });
      begun = true;
    } while (stages > 0);
    return found;
  }

  static TSR_DEVICE void multiply(PipelineParams const& params, SharedStorage& shared, int warp) {
    Scaling const scaling = Scaling::of(params);
    shared.for_each_item(
        params, shared.converted, warp,
        [&](Item const& item, int stages, State& at) __attribute__((always_inline)) {
          Sums totals = {}, inner = {};
          unsigned const found =
              is_along_k(params.a)
                  ? sum_item<true>(params, shared, at, stages, scaling, totals, inner)
                  : sum_item<false>(params, shared, at, stages, scaling, totals, inner);
          Item const done = item;
          if (Listed && params.strips &&
              !(params.strips[done.tile] >> (done.at.row % kTile / 16 + warp) & 1))
            return;
          if (complete(totals, inner, params.k, found & kHuge * shared.kEachConverter)) {
            Tile const own = {done.at.batch, done.at.row + 16 * warp, done.at.column};
            return multiply_carefully(params, own, Width, Slice(params, done.slice));
          }
          // The scaling is undone along with alpha, so that a subnormal result rounds once.
          float const alpha = params.slices > 1 ? 1 : params.alpha;
          float factor = alpha * scaling.undo();
          if (fabsf(factor) < FLT_MIN || isinf(factor)) {  // then no subnormal sum can matter
            factor = alpha;
#pragma unroll
            for (float& total : totals) total *= scaling.undo();
          }
          store<4>(params, done, totals, [&](int) { return factor; });
        });
  }

  static TSR_DEVICE void run(PipelineParams const& params, Maps const& maps) {
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<SharedStorage*>(memory);
    int const warp = warp_uniform(threadIdx.x / 32);
    pdl_launch_dependents();
    shared.begin(params, maps);
    if (warp < kMultipliers) {
      cutlass::arch::warpgroup_reg_alloc<Width == kTile ? 232 : 216>();
      return multiply(params, shared, warp);
    }
    cutlass::arch::warpgroup_reg_dealloc<Width == kTile ? 40 : 72>();
    if (warp == kLoader) {
      shared.template load<kInnerDepth / kPipelineDepth, (Width < kTile)>(params, maps);
      return;
    }
    auto convert = [&](auto lowers) {
      is_along_k(params.b) ? shared.template convert<true, lowers>(params.b, warp - kMultipliers)
                           : shared.template convert<false, lowers>(params.b, warp - kMultipliers);
    };
    Scaling::of(params).lowers ? convert(std::true_type()) : convert(std::false_type());
  }
};

// A list of few tiles would leave most SMs idle, so narrow blocks share each, with the same bits.
template <class Wide, class Narrow>
TSR_DEVICE void run_listed(PipelineParams const& params, Maps const& maps) {
  pdl_launch_dependents();
  if (params.list.length) pdl_wait();
  int const tiles = warp_uniform(length_of(params, params.list));
  if (tiles == 0) return;
  // A narrow block takes a quarter of the columns, in under half of the time.
  // Without TMA it takes nearly as long, since it copies all of A's rows.
  bool const is_few =
      params.list.length && tiles * params.slices * (params.mapped[0] ? 2 : 4) <= gridDim.x;
  is_few ? Narrow::run(params, maps) : Wide::run(params, maps);
}

}  // namespace tsr::bf16
