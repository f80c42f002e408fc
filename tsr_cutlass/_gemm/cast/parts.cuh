// The split engine's cast: splits each value into a high and a low FP16 part, and records each
// row's scale and profile (see profile.cuh).
//
// A block or a cluster takes a few rows over all of K. It guesses their scales from a sample, finds
// their true maxima as it splits them, and splits them again if a guess overflowed.
#pragma once

#include "cluster.cuh"
#include "profile.cuh"
#include "row_reader.cuh"

namespace tsr::splitting {

using namespace reading;

constexpr float kSumSteps = 16;  // sums are integers, so no order of additions changes their bits
constexpr unsigned kHasFraction = 1u << 31, kHasModest = 1u << 30, kFraction = (1 << 23) - 1;

// What has been found in a row. All but `top` are of its scaled values.
struct Found {
  unsigned long long sum;  // of magnitudes
  unsigned top;            // the bits of a magnitude, which order as integers do, with NaN last
  unsigned bits;           // the OR of the fractions, and the two flags above
  unsigned tiny, tinier, large;

  // other(field) gives that field of another's findings.
  template <class Other>
  TSR_DEVICE void merge(Other other) {
    sum += other(&Found::sum), top = max(top, other(&Found::top)), bits |= other(&Found::bits);
    tiny += other(&Found::tiny), tinier += other(&Found::tinier), large += other(&Found::large);
  }
};

struct Shared {
  int64_t origin;  // in a batch: the offset of the block's matrix, and its number
  int matrix;
  Found found[kTile];
  float roots[kTile];
  unsigned occupied[kTile / kRows];
  unsigned spoiled;  // a guess has overflowed, so the rest of this attempt only finds the maxima
};

// One thread's part in a block's rows. Lanes lie along the source's contiguous axis.
struct Place {
  int group, run;  // of kRows rows, and of kRun values in a step
  int depth;       // of a step
  unsigned lanes;  // the bits of a lane's number that do not change its rows

  TSR_DEVICE explicit Place(PartsSide const& x) {
    constexpr int kLogThreads = 8, kLogLine = 3;
    static_assert(kPartsThreads == 1 << kLogThreads);
    int const t = opaque(threadIdx.x), log_runs = kLogThreads - x.log_groups;
    int const low = min(x.log_groups, (x.source.column_stride != 1) * kLogLine);
    group = (t & (1 << low) - 1) | t >> (low + log_runs) << low;
    run = t >> low & (1 << log_runs) - 1;
    depth = kRun << log_runs, lanes = ((1 << log_runs) - 1) << low & 31;
  }

  // Reduces over the lanes that share rows, by calling merge(other), where other(x) is x in another
  // such lane. Returns true in one lane of each group.
  template <class Merge>
  TSR_DEVICE bool merge_lanes(Merge merge) const {
#pragma unroll 1
    for (unsigned left = lanes; left; left &= left - 1)
      merge([&](auto x) { return shuffle_xor(x, left & -left); });
    return !(threadIdx.x & lanes);
  }
};

TSR_DEVICE float top_of(float const (&x)[kRun], float top) {
#pragma unroll
  for (float value : x) top = maximum(top, fabsf(value));
  return top;
}

// Stores one run's parts. A row alternates kMmaDepth high parts with kMmaDepth low ones. `to` is
// null outside the matrix.
TSR_DEVICE void split_run(PartsParams const& params, float const (&x)[kRun], float inverse,
                          Found& found, __half* to) {
  if (!(found.bits & kHasFraction)) {
#pragma unroll
    for (float value : x) {
      if (value != truncf(value)) found.bits |= kHasFraction;
      if (value != 0 && fabsf(value) < float(kExactWhole)) found.bits |= kHasModest;
    }
  }
  float y[kRun], sum = 0, least = INFINITY;
  unsigned bits = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    y[i] = x[i] * inverse * inverse;
    sum += fabsf(y[i]), least = fminf(least, fabsf(y[i])), bits |= __float_as_uint(y[i]);
  }
  found.sum += __float2ull_ru(sum * kSumSteps), found.bits |= bits & kFraction;
  found.large += count(y, [](float value) { return fabsf(value) >= float(kLargeValue); });
  if (least < params.tiny) {
    unsigned const zeros = count(x, [](float value) { return value == 0; });
    found.tiny += count(y, [&](float value) { return fabsf(value) < params.tiny; }) - zeros;
    found.tinier += count(y, [&](float value) { return fabsf(value) < params.tinier; }) - zeros;
  }
  uint4 const high = to_fp16(y);
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    y[i] = (y[i] - __half2float(reinterpret_cast<__half const*>(&high)[i])) * params.lift;
  if (!to) return;
  *reinterpret_cast<uint4*>(to) = high;
  *reinterpret_cast<uint4*>(to + kMmaDepth) = to_fp16(y);
}

TSR_DEVICE RowProfile profile_of(Found const& found, unsigned occupied, float root, int k) {
  float const top = __uint_as_float(found.top), inverse = inverse_root(root);
  if (top == 0) return {};
  if (!isfinite(top)) return {0, 0, 0, 0, 0, 0, kNonFinite};
  float const scaled = top * inverse * inverse;
  bool const has_one = found.sum == __float2ull_ru(scaled * kSumSteps);
  bool const is_whole = (found.bits & (kHasFraction | kHasModest)) == kHasModest;
  bool const is_dense = 2 * found.large >= k + found.tiny;
  return {
      occupied,
      rounded_up(scaled),
      rounded_up(__ull2float_ru(found.sum) / kSumSteps),
      rounded_up(__uint2float_ru(found.tiny)),
      rounded_up(__uint2float_ru(found.tinier)),
      rounded_down(__uint2float_rd(found.large)),
      uint16_t(traits_of(found.bits, found.tiny, has_one, is_whole) | (is_dense ? 0 : kUneven))};
}

// Whether any guess in the block has overflowed. Only the lanes still in the loop over K call it.
TSR_DEVICE bool is_spoiled(Shared& shared, bool fit) {
  unsigned const lanes = __activemask();
  bool spoiled = !__all_sync(lanes, fit);
  if (threadIdx.x % 32 == __ffs(lanes) - 1) spoiled |= atomicOr(&shared.spoiled, spoiled);
  return __any_sync(lanes, spoiled);
}

// Stands in for Cluster in the scoring kernel, which is launched without clusters.
struct Alone {
  static constexpr TSR_DEVICE unsigned size() { return 1; }
  static constexpr TSR_DEVICE unsigned rank() { return 0; }
};

TSR_DEVICE int items_in_matrix(PartsSide const& x) {
  return x.panels * (kTile / kRows >> x.log_groups);
}

// A block's rows. Each phase constructs this again, so that it holds no registers in between.
template <class Cluster>
struct Rows {
  PartsParams const& params;
  PartsSide const& x;
  Place const place;
  Shared const& shared;
  int matrix, first;

  TSR_DEVICE Rows(PartsParams const& params, PartsSide const& x, int number, Shared const& shared)
      : params(params), x(x), place(x), shared(shared) {
    matrix = params.batch.rank ? shared.matrix : 0;
    first = (opaque(number) - matrix * items_in_matrix(x)) * kRows << x.log_groups;
  }

  TSR_DEVICE int own_row() const { return first + place.group * kRows; }

  TSR_DEVICE RowReader reader(int k) const {
    int64_t const origin = params.batch.rank ? shared.origin : 0;
    return {x.source, origin + own_row() * x.source.row_stride, x.rows - own_row(), k};
  }

  // Sets each row's `top` from kSampledRuns runs spread over K, or from all runs if it has fewer.
  TSR_DEVICE void sample(Found* found) const {
    int const runs = blocks_of(params.k, kRun);
    float tops[kRows] = {};
#pragma unroll 1
    for (int run = place.run; run < min(runs, kSampledRuns); run += place.depth / kRun) {
      // The sample includes the last two runs, since programs append columns of other sizes, such
      // as norms.
      int const spread = run + 1 < kSampledRuns
                             ? unsigned(runs - 2) * uint64_t(run) / (kSampledRuns - 2)
                             : runs - 1;
      int const k = kRun * (runs <= kSampledRuns ? run : spread);
      RowReader const at = reader(k);
      Fetched fetched;
      float values[kRows][kRun];
      at.fetch(fetched, params.k - k), at.unpack(fetched, values);
#pragma unroll
      for (int r = 0; r < kRows; ++r) tops[r] = top_of(values[r], tops[r]);
    }
    bool const leads = place.merge_lanes([&](auto other) {
#pragma unroll
      for (float& top : tops) top = maximum(top, other(top));
    });
    __syncthreads();
#pragma unroll
    for (int r = 0; r < kRows && leads; ++r)
      atomicMax(&found[place.group * kRows + r].top, __float_as_uint(tops[r]));
    __syncthreads();
  }

  // The blocks of a cluster interleave their steps.
  TSR_DEVICE int first_k() const { return place.run * kRun + Cluster::rank() * place.depth; }

  // The scoring kernel lacks the registers to load a step ahead, and so does any after Hopper.
  static constexpr bool kAhead = !std::is_same_v<Cluster, Alone> && __CUDA_ARCH_LIST__ <= 900;

  TSR_DEVICE void fetch_first(Fetched& fetched) const {
    if (kAhead) reader(first_k()).fetch(fetched, params.k - first_k());
  }

  // With kAhead, `fetched` has the first step. Each later one is loaded while the one before it is
  // split.
  TSR_DEVICE void split_steps(Fetched& fetched, Shared& shared, bool is_guess, Found (&own)[kRows],
                              unsigned& occupied) const {
    if (first >= x.rows) return;
    int k = first_k();
    RowReader at = reader(k);
    __half* to = static_cast<__half*>(x.data) + (int64_t(matrix) * x.rows + own_row()) * x.pitch +
                 (k + k / kMmaDepth * kMmaDepth);
    int const rows = x.rows - own_row(), stride = place.depth * Cluster::size();
    float const volatile* const roots = shared.roots + place.group * kRows;
#pragma unroll 1
    for (; k < x.pitch / 2; to += 2 * stride) {
      float values[kRows][kRun];
      if (!kAhead) at.fetch(fetched, params.k - k);
      at.unpack(fetched, values);
      unsigned any = 0;
#pragma unroll
      for (int i = 0; i < kRows * kRun; ++i) any |= __float_as_uint(values[i / kRun][i % kRun]);
      if (any << 1) occupied |= 1u << (k >> params.log_stretch);
      k += stride, at.advance(stride);
      if (kAhead && k < x.pitch / 2) at.fetch(fetched, params.k - k);
      bool fit = true;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        float const top = top_of(values[r], __uint_as_float(own[r].top));
        own[r].top = __float_as_uint(top), fit &= fits(top, roots[r]);
      }
      if (!is_guess || !is_spoiled(shared, fit)) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          split_run(params, values[r], inverse_root(roots[r]), own[r],
                    r < rows ? to + int64_t(r) * x.pitch : nullptr);
        }
      }
    }
  }
};

TSR_DEVICE void add_findings(Place const& place, Found (&own)[kRows], unsigned occupied,
                             Found* found, unsigned* all_occupied) {
  bool const leads = place.merge_lanes([&](auto other) {
#pragma unroll
    for (Found& row : own) row.merge([&](auto field) { return other(row.*field); });
    occupied |= other(occupied);
  });
  if (leads) atomicOr(all_occupied + place.group, occupied);
#pragma unroll
  for (int r = 0; r < kRows && leads; ++r) {
    Found& all = found[place.group * kRows + r];
    // In two halves, since shared memory has no 64-bit addition.
    auto* const sum = reinterpret_cast<unsigned*>(&all.sum);
    unsigned const low = own[r].sum, carry = atomicAdd(sum, low) + low < low;
    atomicAdd(sum + 1, unsigned(own[r].sum >> 32) + carry);
    atomicMax(&all.top, own[r].top), atomicOr(&all.bits, own[r].bits);
    atomicAdd(&all.large, own[r].large);
    atomicAdd(&all.tiny, own[r].tiny), atomicAdd(&all.tinier, own[r].tinier);
  }
}

// Merges the findings of a cluster's blocks, and gives each block the result. Every thread calls
// it.
template <class Cluster>
TSR_DEVICE void pool_findings(Shared& shared, bool keeps) {
  __syncthreads();
#if __CUDA_ARCH__ >= 900
  if (Cluster::size() == 1) return;
  int const t = opaque(threadIdx.x);
  Found all = {};
  unsigned occupied = 0;
  __cluster_barrier_arrive(), __cluster_barrier_wait();
  for (int rank = 0; keeps && rank < Cluster::size(); ++rank) {
    auto const& theirs = *static_cast<Shared const*>(__cluster_map_shared_rank(&shared, rank));
    all.merge([&](auto field) { return theirs.found[t].*field; });
    occupied |= theirs.occupied[t / kRows];
  }
  __cluster_barrier_arrive(), __cluster_barrier_wait();
  if (keeps) shared.found[t] = all;
  if (keeps && t % kRows == 0) shared.occupied[t / kRows] = occupied;
#endif
}

// Splits one item, which is a block's rows. `item()` gives its number among both operands', and
// whole warps call that. Items run from the last rows back, so the engine finds its first rows in
// L2.
template <class Cluster, class Item>
TSR_DEVICE void split_item(PartsParams const& params, Item item) {
  __shared__ Shared shared;
  auto& [origin, matrix, found, roots, occupied, spoiled] = shared;
  auto side = [&]() -> PartsSide const& { return params.sides[item() >= params.sides[0].items]; };
  auto number = [&] {
    int const in_first = params.sides[0].items;
    return (item() < in_first ? in_first : in_first + params.sides[1].items) - 1 - item();
  };
  auto rows = [&] { return Rows<Cluster>(params, side(), number(), shared); };
  // Whether this thread keeps a row's findings.
  auto keeps = [&] { return opaque(threadIdx.x) < kRows << side().log_groups; };
  int const* const marks = side().marks;
  if (marks && __all_sync(kWholeWarp, !marks[number() / (kTile / kRows >> side().log_groups)]))
    return;

  if (keeps()) found[threadIdx.x] = {};
  if (threadIdx.x < kTile / kRows) occupied[threadIdx.x] = 0;
  if (threadIdx.x == 0) spoiled = false;
  if (params.batch.rank) {
    int const own = number() / items_in_matrix(side());
    int64_t const offset = origin_of(params.batch, side(), side().source, own);
    if (threadIdx.x == 0) matrix = own, origin = offset;
    __syncthreads();
  }
#pragma unroll 1
  for (bool is_guess = true;; is_guess = false) {
    Fetched fetched;
    rows().fetch_first(fetched);
    if (is_guess) {
      rows().sample(found);
      if (keeps())
        roots[threadIdx.x] = root_for(__uint_as_float(found[threadIdx.x].top), kScaledExponent);
    }
    __syncthreads();
    Found own[kRows] = {};
    unsigned own_occupied = 0;
    rows().split_steps(fetched, shared, is_guess, own, own_occupied);
    add_findings(Place(side()), own, own_occupied, found, occupied);
    pool_findings<Cluster>(shared, keeps());
    int const t = opaque(threadIdx.x);
    float const top = keeps() ? __uint_as_float(found[t].top) : 0;
    bool const overflowed = keeps() && is_guess && !fits(top, roots[t]);
    if (!__syncthreads_or(overflowed)) break;
    if (overflowed) roots[t] = root_for(top, kScaledExponent);
    if (keeps()) found[t] = {};
  }
  int const t = opaque(threadIdx.x);
  PartsSide const& x = side();
  int64_t const slot = (int64_t(number()) * kRows << x.log_groups) + t;
  if (!keeps() || Cluster::rank()) return;
  RowProfile const profile = profile_of(found[t], occupied[t / kRows], roots[t], params.k);
  uint4 words;
  memcpy(&words, &profile, sizeof words);
  x.roots[slot] = roots[t], reinterpret_cast<uint4*>(x.profiles)[slot] = words;
}

// Where the planned clusters do not fit, the launch has smaller ones and some blocks to spare.
TSR_DEVICE void split_all(PartsParams const& params) {
  begin_kernel();
  clear_flags(params.flags);
  auto item = [] { return opaque(blockIdx.x) >> Cluster::log_size(); };
  if (item() < params.sides[0].items + params.sides[1].items) split_item<Cluster>(params, item);
}

}  // namespace tsr::splitting
