// Where a source's values are used many times, its channels-last copy holds them already split.
// Each line of 32 channels has a scale of its own, just as if the engine had split it in registers.
#pragma once

#include "split_fused_sm90.cuh"
#include "windows.cuh"

namespace tsr::convolution {

// What the underflow check must know of a line. A line outside the source is all zeros, as is this.
struct alignas(8) LineRecord {
  static constexpr unsigned kFraction = (1 << 23) - 1, kTiny = 1 << 23, kTinier = 1 << 24;
  float top;
  unsigned bits;  // the OR of its fractions, and those flags
};

// Two neighbouring lanes each split 16 channels of a line into `parts`: the high, then the low.
TSR_DEVICE LineRecord split_half_line(float const (&x)[kMmaDepth], unsigned (&parts)[kMmaDepth]) {
  using namespace split_fused;
  float top = 0;
  unsigned least = ~0u, bits = 0;
#pragma unroll
  for (float value : x) {
    top = fmaxf(top, fabsf(value)), least = min(least, zero_last(value));
    bits |= __float_as_uint(value);
  }
  top = fmaxf(top, shuffle_xor(top, 1));
  unsigned const scale = scale_bits(top);
  bits = bits & LineRecord::kFraction | is_below(least, scale, kTinyExponent) * LineRecord::kTiny |
         is_below(least, scale, kTinierExponent) * LineRecord::kTinier;
#pragma unroll
  for (int i = 0; i < kMmaDepth / 2; ++i) {
    float2 const pair = {x[2 * i] * inverse_scale(scale), x[2 * i + 1] * inverse_scale(scale)};
    split_fp16(pair, parts[i], parts[kMmaDepth / 2 + i]);
  }
  return {top, bits | shuffle_xor(bits, 1)};
}

struct PresplitStorage : split_fused::SharedStorage {
  LineRecord records[kFusedSlots][kTile];
};

// A source for split_fused::sum_item. Both operands are in shared memory, so B's low parts cannot
// be lifted. The warpgroups take turns, or they would fall into step and both add at once.
struct Presplit {
  struct Parts {
    float scales[2];
  };
  struct InFlight {};
  static constexpr int kTurnBarriers = 1;  // and the next
  int const group = warp_uniform(threadIdx.x / 128);
  bool const takes_turns;

  // Both warpgroups have rows in all but an item at the edge.
  TSR_DEVICE Presplit(ConvolutionParams const& params, pipeline::Item const& item)
      : takes_turns(warp_uniform(params.m - item.at.row > kTile / 2)) {}

  static TSR_DEVICE void before_all() {
    if (threadIdx.x / 128 == 1) barrier_arrive<256>(kTurnBarriers);
  }
  static TSR_DEVICE void after_all() {
    if (threadIdx.x / 128 == 0) barrier_sync<256>(kTurnBarriers);
  }

  TSR_DEVICE void prepare(split_fused::SharedStorage const& shared, int slot, Parts& parts,
                          split_fused::Row (&rows)[2], bool corrects) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int const row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * r;
      LineRecord const line = static_cast<PresplitStorage const&>(shared).records[slot][row];
      unsigned const bits = split_fused::scale_bits(line.top);
      split_fused::Row& own = rows[r];
      own.top = fmaxf(own.top, line.top), own.tops += line.top, own.bits |= line.bits;
      if (line.bits & line.kTiny) own.tiny += __uint_as_float(bits);
      if (line.bits & line.kTinier) own.tinier += __uint_as_float(bits);
      parts.scales[r] = __uint_as_float(bits | (corrects && own.bits & kLastByte));
    }
  }

  // A line is [high 0, low 0, high 1, low 1]. The small products go first.
  TSR_DEVICE void start(split_fused::SharedStorage const& shared, split_fused::Sums& sums, Parts&,
                        InFlight&, int slot) const {
    constexpr auto kK = cute::SM90::GMMA::Major::K;
    using Mma = std::conditional_t<kFusedWidth == kTile,
                                   cute::SM90::GMMA::MMA_64x128x16_F32F16F16_SS<kK, kK>,
                                   cute::SM90::GMMA::MMA_64x64x16_F32F16F16_SS<kK, kK>>;
    // A's rows lie before B's, in the same form.
    unsigned const before = (kTile - group * kTile / 2) * kLineBytes / 16;
    auto multiply = [&](int of_a, int of_b, bool adds) {
      call_on_sums<Mma>(sums, shared.describe(slot, of_a) - before, shared.describe(slot, of_b),
                        adds, std::make_integer_sequence<int, split_fused::kSums>{});
    };
    if (takes_turns) barrier_sync<256>(kTurnBarriers + group);
    fence(sums);
    cute::warpgroup_arrive();
#pragma unroll
    for (int run = 0; run < 4; ++run) multiply(run, run ^ 1, run > 0);
    multiply(0, 0, true), multiply(2, 2, true);
    cute::warpgroup_commit_batch();
    if (takes_turns) barrier_arrive<256>(kTurnBarriers + 1 - group);
  }

  static TSR_DEVICE void end(Parts&, InFlight&) {}
};

}  // namespace tsr::convolution
