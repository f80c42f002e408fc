// The split engine with fused conversion, for a long A that is used only a few times. B's parts
// come from the cast. A is read in place and split in registers, with a scale for each row and
// stage.
//
// B's low parts are stored kLift times larger, which widens its range by as much. They are
// multiplied by a copy of A's high parts that is kLift times smaller.
//
// If a warp's 16 rows fail the underflow check, the BF16 engine recomputes them.
#pragma once

#include "pipeline_store.cuh"
#include "underflow.cuh"
#include "value_parts.cuh"

namespace tsr::split_fused {

using namespace pipeline;

constexpr int kSums = kFusedWidth / 2;
using Sums = float[kSums];

// The pipeline loads B's parts as if they were float32 along K: a line is high, low, high, low.
struct alignas(1024) Stage {
  float a[kTile * kPipelineDepth], b[kFusedWidth * kPipelineDepth];
};

struct SharedStorage : Pipeline<Stage, kFusedSlots> {
  float4 totals[kSums / 4][32 * kMultipliers];  // they change too seldom to deserve registers
  underflow::Columns columns[kItems];           // the loader writes these beside the items

  TSR_DEVICE uint64_t describe(int slot, int run) const {
    constexpr uint64_t kSwizzled = 1ull << 62, kEightLines = 8 * kLineBytes / 16;
    unsigned const first = descriptor_start(this);
    unsigned const offset = (offsetof(Stage, b) + 2 * kMmaDepth * run) / 16;
    return kSwizzled | kEightLines << 32 | (first + slot * unsigned(sizeof(Stage) / 16) + offset);
  }
};

// One stage of a thread's two rows.
struct Parts {
  unsigned high[kSteps][4], low[kSteps][4];
  float scales[2];
};

// What a thread has seen of one of its rows.
struct Row {
  float top = 0;
  float tops = 0;              // the sum of its largest magnitudes in each stage
  float tiny = 0, tinier = 0;  // the sums of the scales of the stages in which it had such a value
  unsigned bits = 0;           // the OR of its values'
};

// The scale of a row's stage, given its largest magnitude, and one over that.
TSR_DEVICE unsigned scale_bits(float top) {
  return __float_as_uint(fmaxf(top * float(1 / kStageTop), float(kLeastScale))) & 0x7f800000;
}
TSR_DEVICE float inverse_scale(unsigned bits) { return __uint_as_float(0x7f000000 - bits); }

// Whether a value, as `zero_last` gives it, is below that power of two times the scale. It works in
// integers, since ptxas 13.0 folds `zero_last(scale * kSplitTiny)` to a constant.
TSR_DEVICE bool is_below(unsigned least, unsigned scale, int exponent) {
  return least < 2 * (scale - (-exponent << 23)) - 1;
}
constexpr int kTinyExponent = -2, kTinierExponent = -6;
static_assert(kSplitTiny == 0x1p-2 && kFusedTinier == 0x1p-6);

// With `corrects`, the scale of a row that has shown more than 16 bits is 1 + 2^-23 times larger.
// That makes up for truncation, as in split.cuh.
TSR_DEVICE void split(float const (&values)[kSteps][8], Parts& parts, Row (&rows)[2],
                      bool corrects) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    auto own = [&](int i) { return values[i / 4][i / 2 % 2 * 4 + 2 * r + i % 2]; };
    float top = fmaxf(fabsf(own(0)), fabsf(own(1)));
    unsigned least = min(zero_last(own(0)), zero_last(own(1)));
#pragma unroll
    for (int i = 2; i < 4 * kSteps; i += 2) {
      top = fmaxf(top, fmaxf(fabsf(own(i)), fabsf(own(i + 1))));
      least = __vimin3_u32(least, zero_last(own(i)), zero_last(own(i + 1)));
    }
    rows[r].tops += top;
    top = fmaxf(top, shuffle_xor(top, 1)), top = fmaxf(top, shuffle_xor(top, 2));
    unsigned const bits = scale_bits(top);
    float const scale = __uint_as_float(bits);
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) rows[r].bits |= __float_as_uint(own(i));
    parts.scales[r] = __uint_as_float(bits | (corrects && rows[r].bits & kLastByte));
    float const inverse = inverse_scale(bits);
    rows[r].top = fmaxf(rows[r].top, top);
    if (is_below(least, bits, kTinyExponent)) rows[r].tiny += scale;
    if (is_below(least, bits, kTinierExponent)) rows[r].tinier += scale;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      float2 const y = {own(2 * i) * inverse, own(2 * i + 1) * inverse};
      split_fp16(y, parts.high[i / 2][i % 2 * 2 + r], parts.low[i / 2][i % 2 * 2 + r]);
    }
  }
}

// The small products go first, since each addition to a large sum truncates.
TSR_DEVICE void start_products(SharedStorage const& shared, Sums& sums, Parts& a,
                               unsigned (&lowered)[kSteps][4], int slot) {
  constexpr auto kK = cute::SM90::GMMA::Major::K;
  using Mma =
      std::conditional_t<kFusedWidth == kTile, cute::SM90::GMMA::MMA_64x128x16_F32F16F16_RS<kK, kK>,
                         cute::SM90::GMMA::MMA_64x64x16_F32F16F16_RS<kK, kK>>;
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) {
    __half2 const pair = __hmul2(reinterpret_cast<__half2 const&>(a.high[i / 4][i % 4]),
                                 __float2half2_rn(float(1 / kLift)));
    lowered[i / 4][i % 4] = reinterpret_cast<unsigned const&>(pair);
  }
  fence(sums), fence(a.high), fence(a.low), fence(lowered);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    wgmma<Mma>(sums, lowered[step], shared.describe(slot, 2 * step + 1), step > 0);
    wgmma<Mma>(sums, a.low[step], shared.describe(slot, 2 * step), true);
  }
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    wgmma<Mma>(sums, a.high[step], shared.describe(slot, 2 * step), true);
  cute::warpgroup_commit_batch();
}

// Calls act(total, i) on each of the thread's totals.
template <class Act>
TSR_DEVICE void for_each_total(SharedStorage& shared, bool begun, Act act) {
#pragma unroll
  for (int i = 0; i < kSums; i += 4) {
    float4& kept = shared.totals[i / 4][threadIdx.x];
    float4 x = begun ? kept : float4{};
    act(x.x, i), act(x.y, i + 1), act(x.z, i + 2), act(x.w, i + 3);
    kept = x;
  }
}

// An item's sums, in A's true units and B's scaled ones.
struct Summed {
  Sums sums = {};
  Sums least_sizes;  // if `may_lose`: lower bounds on each |A|*|B|, from sums over parts of K
  Row rows[2];
  bool may_lose;  // some value of the warp's rows, or of the columns, is tiny
};

// How the main loop gets A's parts: it reads FP32 values from the stage, and splits them.
template <bool AlongK>
struct Splitting {
  using Parts = split_fused::Parts;
  using InFlight = unsigned[kSteps][4];  // A's lowered high parts
  PipelineParams const& params;
  unsigned const first = SharedStorage::first_of_a<AlongK>();

  TSR_DEVICE void prepare(SharedStorage const& shared, int slot, Parts& parts, Row (&rows)[2],
                          bool corrects) const {
    float values[kSteps][8];
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      shared.read_a<AlongK>(params.a, first, slot, step, values[step]);
    split(values, parts, rows, corrects);
  }

  TSR_DEVICE void start(SharedStorage const& shared, Sums& sums, Parts& a, InFlight& lowered,
                        int slot) const {
    start_products(shared, sums, a, lowered, slot);
  }

  static TSR_DEVICE void end(Parts& a, InFlight& lowered) {
    fence(a.high), fence(a.low), fence(lowered);
  }
};

// While one stage is on the Tensor Cores, the next one of A is prepared.
template <class Source>
TSR_DEVICE void sum_item(Source const& source, SharedStorage& shared,
                         PipelineState<kFusedSlots>& at, int stages,
                         underflow::Columns const& columns, Summed& x) {
  using Parts = typename Source::Parts;
  bool const corrects = !(columns.traits & kFewBits);
  Parts a[2];
  auto prepare = [&](int slot, Parts& parts, bool is_even) {
    source.prepare(shared, slot, parts, x.rows, corrects && is_even);
  };
  prepare(at.slot, a[0], true);
  Sums part;
  float scales[2];
  int done = 0;
  auto take_stage = [&](Parts& now, Parts& next, bool is_even) {
    typename Source::InFlight in_flight;
    source.start(shared, part, now, in_flight, at.slot);
    if (is_even && done && done % kInnerStages == 0) {
      for_each_total(shared, done > kInnerStages,
                     [&](float& total, int i) { promote(total, x.sums[i]); });
    }
    if (++done < stages) {
      shared.loaded[at.next().slot].wait(at.next().phase);
      prepare(at.next().slot, next, !is_even);
    }
    cute::warpgroup_wait<0>();
    fence(part), source.end(now, in_flight);
    shared.release(at.slot), at = at.next();
    scales[0] = now.scales[0], scales[1] = now.scales[1];
#pragma unroll
    for (int i = 0; i < kSums; ++i) x.sums[i] = fmaf(part[i], scales[row_in_pair(i)], x.sums[i]);
    fence(x.sums);
    return done < stages;
  };
#pragma unroll 1
  while (take_stage(a[0], a[1], true) && take_stage(a[1], a[0], false)) continue;

  x.may_lose = __any_sync(kWholeWarp, x.rows[0].tiny + x.rows[1].tiny + columns.tiny_loss != 0);
#pragma unroll
  for (int i = 0; i < kSums; ++i) x.least_sizes[i] = part[i];
  if (x.may_lose) {
#pragma unroll
    for (int i = 0; i < kSums; ++i)
      x.least_sizes[i] = fmaxf(fabsf(part[i] * scales[row_in_pair(i)]), fabsf(x.sums[i]));
  }
  if (stages <= kInnerStages) return;
  for_each_total(shared, true,
                 [&](float total, int i) { x.least_sizes[i] += fabsf(total), x.sums[i] += total; });
}

// A row over this slice of K, as the cast would have profiled it. `root` becomes that of its scale.
TSR_DEVICE underflow::Row profile_of(Row row, float& root) {
#pragma unroll
  for (int lanes = 1; lanes < 4; lanes *= 2) {
    row.tops += shuffle_xor(row.tops, lanes);
    row.bits |= shuffle_xor(row.bits, lanes);
    row.tiny += shuffle_xor(row.tiny, lanes), row.tinier += shuffle_xor(row.tinier, lanes);
  }
  root = root_for(fmaxf(row.top, float(kLeastScale * kStageTop)), kScaledExponent);
  float const inverse = inverse_root(root) * inverse_root(root);     // no stage has a larger scale
  float const per_stage = 4 * kSteps * float(kFusedStep) * inverse;  // all may have been tiny
  // Nothing has tested for whole numbers. These are the sizes that they would have to reach.
  bool const is_long = row.bits & 1, may_be_whole = row.top >= (is_long ? 0x1p23f : 1);
  unsigned traits = traits_of(row.bits, row.tiny != 0, row.tops == row.top, may_be_whole);
  if (row.top < 0x1p11f) traits &= ~(kWholeWide | kWholeInexact);
  if (!(row.top < float(kLargestTop))) traits = kNonFinite;
  return {row.top * inverse,
          row.tops * inverse * (4 * kSteps),
          float(kFusedStep),
          row.tiny * per_stage,
          row.tinier * per_stage,
          0,
          ~0u,
          row.top ? traits : 0};
}

// `root_of(i)` is that of sum i's column.
template <class RootOf>
TSR_DEVICE bool passes(FusedSplitParams const& params, Tile corner,
                       underflow::Columns const& columns, Summed const& x, RootOf root_of) {
  // Most strips have nothing tiny, and no row or column that must be exact.
  auto is_inexact = [](Row row) { return (row.bits & 1 || row.top == 0) && row.top < 0x1p23f; };
  bool const may_conflict =
      !is_inexact(x.rows[0]) || !is_inexact(x.rows[1]) || columns.traits & (kSelects | kNonFinite);
  if (__builtin_expect(!__any_sync(kWholeWarp, x.may_lose || may_conflict), true)) return true;

  float roots[2], least[2] = {INFINITY, INFINITY};
  underflow::Row const rows[] = {profile_of(x.rows[0], roots[0]), profile_of(x.rows[1], roots[1])};
  if (conflict(__reduce_or_sync(kWholeWarp, rows[0].traits | rows[1].traits), columns.traits))
    return false;
  if (!x.may_lose) return true;
  auto scaled = [&](float size, int r) {
    return size * (inverse_root(roots[r]) * inverse_root(roots[r]));
  };
#pragma unroll
  for (int i = 0; i < kSums; ++i)
    if (root_of(i) != 0) least[row_in_pair(i)] = fminf(least[row_in_pair(i)], x.least_sizes[i]);
  auto is_plain = [&](int r) { return scaled(least[r], r) >= strict_need(rows[r], columns); };
  if (__builtin_expect(__all_sync(kWholeWarp, is_plain(0) && is_plain(1)), true)) return true;

  bool const is_strict = params.stacked || underflow::may_be_masked(params, corner);
  underflow::Needs own[] = {needs_of(params, is_strict, rows[0], roots[0], columns),
                            needs_of(params, is_strict, rows[1], roots[1], columns)};
  // Each slice is checked alone. Their losses may add up in entries where their sizes do not.
  if (params.slices > 1) {
    for (underflow::Needs& row : own) row.norm *= 2 * sqrtf(params.slices);
  }
  auto needs = [&](int r) { return own[r]; };
  auto weights = [&](int block) {
    return float2{columns.weight(root_of(4 * block)), columns.weight(root_of(4 * block + 1))};
  };
  underflow::PendingEntries<1> pending;
  pending.begin(needs, weights, kSums / 4);
  pending.clear<kSums>([&](int i) { return scaled(x.least_sizes[i], row_in_pair(i)); }, needs,
                       weights);
  return !pending.remain();
}

TSR_DEVICE int64_t first_column(FusedSplitParams const& params, Tile corner) {
  return int64_t(panel_of(params, params.cast, corner.batch, corner.column / kTile)) * kTile;
}

// Calls store(item, sums, factor) if the warp's rows pass. Sum i must be multiplied by factor(i).
template <class Store>
TSR_DEVICE void finish(FusedSplitParams const& params, Item const& item,
                       underflow::Columns const& columns, int warp, Summed& x, Store store) {
  float const alpha = params.slices > 1 ? 1 : params.alpha;
  auto const* own_roots =
      reinterpret_cast<float2 const*>(params.cast.roots + first_column(params, item.at));
  float2 roots[kSums / 4];
#pragma unroll
  for (int i = 0; i < kSums / 4; ++i) roots[i] = own_roots[4 * i + threadIdx.x % 4];
  auto root_of = [&](int sum) { return sum % 2 ? roots[sum / 4].y : roots[sum / 4].x; };
  auto is_normal = [](float x) { return fabsf(x) >= FLT_MIN && fabsf(x) <= FLT_MAX; };
  auto in_range = [&](float root) {
    return is_normal(root * root) && is_normal(root * root * alpha);
  };
  bool const scales_fit =
      columns.unit == 0 || (in_range(columns.least_root) && in_range(columns.unit));
  if (!scales_fit || !passes(params, item.at, columns, x, root_of))
    return underflow::reject(params.rejected, params.tiles, item.tile, warp);
  store(item, x.sums, [&](int i) { return root_of(i) * root_of(i) * alpha; });
}

// The loader calls this as it starts each item.
struct ColumnSummariser {
  float lift = kLift;  // of their low parts
  unsigned taken = 0;
  int64_t summarised = -1;
  underflow::Columns columns;

  TSR_DEVICE void operator()(FusedSplitParams const& params, SharedStorage& shared, Tile corner) {
    if (int64_t const first = first_column(params, corner); first != summarised) {
      float roots[4];
      pdl_wait();
      columns.summarise(params.profiles + first, params.cast.roots + first,
                        float(kSplitStep) / lift, roots);
      summarised = first;
    }
    if (threadIdx.x % 32 == 0) shared.columns[taken % shared.kItems] = columns;
    ++taken;
  }
};

// The whole kernel, once its barriers are ready. The last warpgroup calls load(warp). For each
// item, the others call with_source(item, sum), which must call sum(source) with a source for
// `sum_item`.
template <class Load, class WithSource, class Store>
TSR_DEVICE void specialise(FusedSplitParams const& params, SharedStorage& shared, Load load,
                           WithSource with_source, Store store) {
  int const warp = warp_uniform(threadIdx.x / 32);
  if (warp >= kMultipliers) {
    cutlass::arch::warpgroup_reg_dealloc<72>();
    return load(warp);
  }
  cutlass::arch::warpgroup_reg_alloc<216>();
  shared.for_each_item(params, shared.loaded, warp, [&](Item const& item, int stages, auto& at) {
    underflow::Columns const& columns = shared.columns[&item - shared.items];
    Summed summed;
    with_source(item, [&](auto const& source) __attribute__((always_inline)) {
      sum_item(source, shared, at, stages, columns, summed);
    });
    finish(params, Item(item), columns, warp, summed, store);
  });
}

// A `with_source` for an A that the stages hold in FP32.
TSR_DEVICE auto splitting_on_chip(PipelineParams const& params) {
  return [&params](Item const&, auto sum) {
    is_along_k(params.a) ? sum(Splitting<true>{params}) : sum(Splitting<false>{params});
  };
}

TSR_DEVICE void run(FusedSplitParams const& params, Maps const& maps) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<SharedStorage*>(memory);
  pdl_launch_dependents();
  shared.begin(params, maps);
  auto load = [&](int warp) {
    if (warp != kLoader) return;
    ColumnSummariser summarise;
    shared.load<1, true>(params, maps, [&](Tile corner) {
      summarise(params, shared, corner);
      return [](int, int) {};
    });
  };
  auto write = [&](Item const& item, Sums& sums, auto factor) {
    store<2>(params, item, sums, factor);
  };
  specialise(params, shared, load, splitting_on_chip(params), write);
}

}  // namespace tsr::split_fused
