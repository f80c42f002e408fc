// Casts some steps of one panel. The output runs along K, whichever way the source runs.
#pragma once

#include "cast_values.cuh"
#include "stats.cuh"

namespace tsr::casting {

// Sums the threads' statistics over the panel's rows, in a fixed order. Four lanes share each k,
// and each lane adds two strips of 16 rows.
TSR_DEVICE void store_stats(Shared const& shared, CastParams const& params, Panel const& panel,
                            int step) {
  int const depth = params.k,
            rows = params.stacked_rows && &panel.operand == &params.a ? params.stacked_rows : kTile;
  constexpr float kHalfSpacing = 0x1p-11f;  // of FP16, relative to the power of two below a value
  __syncthreads();
  unsigned const t = threadIdx.x, lane = t % 32, slot = t / 32 * 8 + lane % 8;
  auto strip = [&](int number) {
    constexpr int kGroups = kStripRows / kRows;
    Column sum = shared.stats[number * kGroups][slot];
#pragma unroll
    for (int i = 1; i < kGroups; ++i) sum.merge(shared.stats[number * kGroups + i][slot]);
    return sum;
  };
  Column sum = strip(lane / 8 * 2);
  sum.merge(strip(lane / 8 * 2 + 1), rows <= kStripRows);
#pragma unroll
  for (int lanes = 8; lanes < 32; lanes *= 2) {
    auto other = [&](auto x) { return shuffle_xor(x, lanes); };
    sum.merge({other(sum.squares), other(sum.variance), other(sum.peak), other(sum.nonzero)},
              rows <= lanes / 4 * kStripRows);
  }
  float const mark = sum.nonzero >> slot / kRuns & 1 ? float(kNonzero) : 0;
  float4 const stats = {sum.squares + mark, fmaf(sum.variance, kHalfSpacing, mark),
                        fmaf(sum.peak, kHalfSpacing, mark)};
  int const k = step * kCastDepth + slot % kRuns * kRun + slot / kRuns;
  if (lane < 8 && k < stats_pitch(depth))
    stats_of(panel.operand, panel.number, depth)[k] = pack_stats(stats);
}

// One thread's walk over every `stride`th step of a panel, from `first` on.
struct Walk {
  Place place;
  int step, stride;
  RowReader reader;
  Fetched fetched;

  TSR_DEVICE int k() const { return step * kCastDepth + place.run * kRun; }

  TSR_DEVICE Walk(CastParams const& params, Panel const& panel, int first, int stride)
      : place(panel.operand.source),
        step(first),
        stride(stride),
        reader(panel.reader(place.group * kRows, k())) {
    reader.fetch(fetched, params.k - k());
  }

  // Returns whether there is another step.
  TSR_DEVICE bool fetch_next(CastParams const& params) {
    step += stride;
    if (step >= params.steps) return false;
    reader.advance(stride * kCastDepth);
    reader.fetch(fetched, params.k - k());
    return true;
  }
};

// Casts a walk's steps with the scales that are set, and adds to the block's findings.
template <Mode M>
TSR_DEVICE void cast_steps(Shared& shared, CastParams const& params, Panel const& panel,
                           Walk& walk) {
  // A step is loaded while the one before it is cast, where the registers allow.
  constexpr bool kAhead = M == Mode::kStochastic && __CUDA_ARCH_LIST__ == 900;
  constexpr unsigned kHalfNan = 0x7fff;
  int const row = walk.place.group * kRows;
  int64_t const pitch = params.padded_k;
  __half* const first = static_cast<__half*>(panel.operand.data) + (panel.first_row + row) * pitch;
  PerRow& tops = shared.tops[threadIdx.x] = {};
#pragma unroll 1
  for (;;) {
    unsigned const step = walk.step, k = walk.k();
    Values values;
    walk.reader.unpack(walk.fetched, values.x);
    bool const more = kAhead && walk.fetch_next(params);
    bool const overflowed = inspect(shared, values, walk.place.group, k);
    if (__any_sync(kWholeWarp, values.nonzero) && threadIdx.x % 32 == 0)
      atomicOr(&shared.found.occupied, 1u << (step * params.per_stretch >> kStretchShift));
    // After this barrier, the last step's statistics have been read. If the panel is to be cast
    // again, only its maxima matter.
    if (__syncthreads_or(overflowed && !shared.again)) {
      if (kAhead ? more : walk.fetch_next(params)) continue;
      break;
    }
    if (is_narrow(panel.operand.source) && !values.some_tiny) {
      scale_values(shared, values, walk.place);
    } else {
      round_values<M>(shared, values, walk.place, k);
    }

    __half* to = first + k;
    int const stored_rows = k < params.padded_k ? panel.rows - row : 0;
#pragma unroll
    for (int r = 0; r < kRows; ++r, to += pitch) {
      float const to_stored = shared.scalings[r][walk.place.group].grid_to_stored;
#pragma unroll
      for (float& value : values.x[r]) value *= to_stored;
      uint4 run = to_fp16(values.x[r]);
      // The dither's carry can wipe out a NaN. One anywhere in the row has the same effect.
      if (tops.values[r] > magnitude(INFINITY)) run.x = kHalfNan;
      if (r < stored_rows) *reinterpret_cast<uint4*>(to) = run;
    }
    store_stats(shared, params, panel, step);
    if (kAhead ? !more : !walk.fetch_next(params)) break;
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) atomicMax(shared.found.maxima + row + r, tops.values[r] / 2);
  __syncthreads();
}

}  // namespace tsr::casting
