// Recomputes, on the BF16 engine, the strips of 16 rows that failed the underflow check.
#pragma once

#include "bf16_sm90.cuh"
#include "gather.cuh"
#include "scatter.cuh"

namespace tsr::convolution {

using Fallback = bf16::Kernel<kTile, kFallbackSlots, false>;

__device__ Maps no_maps;

TSR_DEVICE void gather_both(ConvolutionParams const& params, Part const& part, Tile corner, int k,
                            bf16::Stage<kTile>& stage) {
#pragma unroll 1
  for (int box = 0; box < kBoxes; ++box) {
    BoxGatherer(part, corner.row + box * kLine).gather(opaque(k), stage.a + box * kLine * kLine);
  }
  Dense const b = part.b();
  int const lane = own_lane(), offset = b.offset_of(k + lane), across = b.across();
  int const columns = offset < 0 ? 0 : params.n - corner.column;
  float const* from = b.data() + offset + int64_t(corner.column) * across;
#pragma unroll 4
  for (int column = 0; column < kTile; ++column, from += across) {
    cp_async_if_less<4>(shared_address(stage.b) + swizzle_128b(column, lane), from, column,
                        columns);
  }
}

// One warp computes its 16 rows in FP64, where the engine's raised values may have overflowed.
TSR_DEVICE void multiply_in_fp64(ConvolutionParams const& params, Tile at) {
  Part const part(params, at.batch);
  Windows const& w = params.windows;
  Dense const b = part.b();
  Destination const to(part);
  int const lane = own_lane();
  auto window = [&](int row, int k) {
    int const pixel = w.makes_filter ? k : row, entry = w.makes_filter ? row : k;
    Group const group(w, part.phase, entry / kGroup);
    Place const first = Pixel(part.phase, pixel).in_source(w, part.phase, w.source),
                second = group.in_source(w, w.source);
    bool const inside = entry % kGroup < group.channels && is_inside(w, first, second);
    return inside ? w.source.data[first.offset + second.offset + entry % kGroup * w.source.second]
                  : 0;
  };
#pragma unroll 1
  for (int block = 0; block < 2 * kTile / 8; ++block) {  // of 8 x 8
    int const row = at.row + block % 2 * 8 + lane / 4, left = at.column + block / 2 * 8;
    if (left >= params.n) return;
    double sums[2] = {};
#pragma unroll 1
    for (int first = 0; first < part.depth; first += 4) {
      int const k = part.first_k + first + lane % 4, offset = b.offset_of(k), own = left + lane / 4;
      float const other = offset >= 0 && own < params.n ? b.data()[offset + own * b.across()] : 0;
      mma_fp64_k4(sums, window(row, k), other);
    }
    int const offset = to.offset_of(row);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int const column = left + lane % 4 * 2 + i;
      if (offset < 0 || column >= params.n) continue;
      to.data[offset + column * to.across] = sums[i] + (to.bias() ? to.bias()[column] : 0);
    }
  }
}

TSR_DEVICE void recompute(ConvolutionParams const& params) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Fallback::SharedStorage*>(memory);
  begin_kernel();
  int const warp = warp_uniform(threadIdx.x / 32);
  if (blockIdx.x >= warp_uniform(*params.list.length)) return;
  shared.begin(params, no_maps);

  if (warp >= kMultipliers) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp != kLoader) return shared.convert<true, false, false>(params.b, warp - kMultipliers);
    auto start = [&](Part const&, Tile corner) {
      return [&params, &shared, corner](int slot, int, int k) {
        gather_both(params, Part(params, opaque(corner.batch)), corner, k, shared.stages[slot]);
        return 0u;
      };
    };
    auto listed = [&](int item) { return params.list.indices[item]; };
    int const volatile& count = *params.list.length;  // which then holds no register
    return load_items<kInnerDepth / kPipelineDepth, true>(params, shared, count, listed, start);
  }
  cutlass::arch::warpgroup_reg_alloc<232>();
  bf16::Scaling const scaling;
  auto multiply = [&](Item const& item, int stages, auto& at) __attribute__((always_inline)) {
    Fallback::Sums totals = {}, inner = {};
    unsigned const found =
        params.windows.makes_filter
            ? Fallback::sum_item<true>(params, shared, at, stages, scaling, totals, inner)
            : Fallback::sum_item<false>(params, shared, at, stages, scaling, totals, inner);
    Tile const corner = item.at;
    if (!(params.rejected.strips[item.tile] >> warp & 1)) return;
    if (bf16::complete(totals, inner, params.k, found & bf16::kHuge * shared.kEachConverter)) {
      return multiply_in_fp64(params, {corner.batch, corner.row + 16 * warp, corner.column});
    }
    scatter<4, 1>(params, corner, totals, [&](int) { return scaling.undo(); });
  };
  shared.for_each_item(params, shared.converted, warp, multiply);
}

}  // namespace tsr::convolution
