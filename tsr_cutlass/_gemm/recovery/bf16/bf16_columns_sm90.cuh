// Splits B into BF16 parts in shared memory. Three warps of the loader's warpgroup, the converters,
// do that.
#pragma once

#include "bf16.cuh"
#include "pipeline_sm90.cuh"

namespace tsr::bf16 {

using namespace pipeline;

constexpr int kConverters = 3;
static_assert(kMultipliers + kConverters == kLoader && kRuns == kConverters + 1);

template <int Width>
struct alignas(1024) Stage {
  float a[kTile * kPipelineDepth], b[Width * kPipelineDepth];
  uint4 parts[kParts][kRuns][Width];  // eight values of a column in each element
};

template <int Width, int Slots, bool Listed>
struct SplittingPipeline : Pipeline<Stage<Width>, Slots, false, Listed> {
  static constexpr unsigned kBoxes = Width / kLine, kEachConverter = 0x01010101;

  cutlass::arch::ClusterBarrier converted[Slots];
  alignas(4) uint8_t findings[Slots][4];  // of each converter

  TSR_DEVICE void begin(PipelineParams const& params, Maps const& maps) {
    if (threadIdx.x < Slots)
      converted[threadIdx.x].init(kConverters * kArrivingLanes),
          findings[threadIdx.x][kConverters] = 0;
    Pipeline<Stage<Width>, Slots, false, Listed>::begin(params, maps);
  }

  // One lane's column of one run of one box.
  //
  // An MMA leaves a thread two columns of every eight. They are permuted here so that it has four
  // adjacent ones of every 16, and dealt to the lanes so that no access has a bank conflict.
  template <bool AlongK>
  struct Task {
    unsigned from, to;  // bytes into B's values, and into a part

    TSR_DEVICE explicit Task(unsigned run) {
      unsigned const lane = threadIdx.x % 32, pair = lane >> 2 & 1, rest = lane & 0x11;
      unsigned const quad = (lane >> 1 & 1) | (pair ^ (lane >> 3 & 1)) << 1;
      unsigned const column = rest | quad << 2 | pair << 1, place = rest | pair << 3 | quad << 1;
      from = AlongK ? swizzle_128b(column, 8 * run) : 8 * run * kLineBytes + 4 * column;
      to = (run * Width + place) * sizeof(uint4);
    }

    // From run `warp` of the first box to the last run of box `warp`.
    TSR_DEVICE Task last_run(unsigned warp) const {
      Task task = *this;
      unsigned const runs = kRuns - 1 - warp, own = opaque(from);
      task.from = warp * kBoxBytes + (AlongK ? own ^ 32 * runs : own + 8 * runs * kLineBytes);
      task.to = opaque(to) + (runs * Width + warp * kLine) * sizeof(uint4);
      return task;
    }

    // `later` is a number of boxes further on.
    TSR_DEVICE void read(Matrix const& b, Stage<Width> const& stage, unsigned later,
                         float (&values)[8]) const {
      if constexpr (kAnyType) {  // `from` is the place of the first value, if it were a float32
        unsigned const line = from / kLineBytes + later * kLine, byte = from % kLineBytes;
        uint2 const first = AlongK ? uint2{line, (byte ^ line % 8 * 16) / 4}
                                   : uint2{line / kLine * kLine + byte / 4, line % kLine};
        read_any_type<AlongK, AlongK>(b, stage.b, values, first,
                                      [](unsigned i) { return uint2{0, i}; });
      }
      char const* const box = reinterpret_cast<char const*>(stage.b) + later * kBoxBytes;
#pragma unroll
      for (int i = 0; i < 8 && !kAnyType; i += AlongK ? 4 : 1) {
        if constexpr (AlongK) {
          float4 const x = *reinterpret_cast<float4 const*>(box + (from ^ 4 * i));
          values[i] = x.x, values[i + 1] = x.y, values[i + 2] = x.z, values[i + 3] = x.w;
        } else {
          values[i] = *reinterpret_cast<float const*>(box + from + i * kLineBytes);
        }
      }
    }

    TSR_DEVICE void write(Stage<Width>& stage, unsigned later, Fragments const& parts) const {
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        char* const box = reinterpret_cast<char*>(stage.parts[i][0] + later * kLine);
        *reinterpret_cast<uint4*>(box + to) = {parts[i][0], parts[i][1], parts[i][2], parts[i][3]};
      }
    }
  };

  // A box has four runs of K. Each converter takes one run of every box, and they share the fourth
  // runs round-robin. Unless it is `Hurried`, it takes fewer registers.
  template <bool AlongK, bool Lowers, bool Hurried = !Lowers>
  TSR_DEVICE void convert(Matrix const& b, unsigned warp) {
    constexpr unsigned kRounds = kBoxes + (kBoxes + kConverters - 1) / kConverters;
    Task<AlongK> const own(warp);
    auto task = [&](unsigned round) { return round < kBoxes ? own : own.last_run(warp); };
    auto later = [](unsigned round) {
      return round < kBoxes ? round : (round - kBoxes) * kConverters;
    };
    auto exists = [&](unsigned round) {
      return round + 1 < kRounds || warp + later(round) < kBoxes;
    };
    for (PipelineState<Slots> at;; at = at.next()) {
      Stage<Width>& stage = this->stages[at.slot];
      this->loaded[at.slot].wait(at.phase);
      bool const ends = this->is_end[at.slot];
      Fragments parts;
      Largest largest;
      float values[2][8];
      if (!ends && Hurried) {
        // With no test in the way, each task's loads hide behind the one before.
        own.read(b, stage, 0, values[0]);
#pragma unroll
        for (unsigned round = 0; round < kRounds && exists(round); ++round) {
          if (round + 1 < kRounds && exists(round + 1))
            task(round + 1).read(b, stage, later(round + 1), values[~round & 1]);
          split_bf16(values[round & 1], Scaling().factor(), parts), largest.see(parts);
          task(round).write(stage, later(round), parts);
        }
      }
      unsigned found = largest.reaches(kSafe) ? kHuge : 0;
      if (__builtin_expect(Hurried ? found && largest.reaches(Scaling::kUnraisable) : !ends,
                           false)) {
        found = 0;
#pragma unroll 1
        for (unsigned round = 0; round < kRounds && exists(round); ++round) {
          task(round).read(b, stage, later(round), values[0]);
          found |= Hurried ? split_any(values[0], parts, {}) : split(values[0], parts, {Lowers});
          task(round).write(stage, later(round), parts);
        }
      }
      cutlass::arch::fence_view_async_shared();
      if (cute::elect_one_sync()) findings[at.slot][warp] = found;
      arrive_as_warp(converted[at.slot]);
      if (ends) return;
    }
  }

  // What the converters found in a stage, with a byte for each.
  TSR_DEVICE unsigned found_in(int slot) const {
    return *reinterpret_cast<unsigned const*>(findings[slot]);
  }

  // For wgmma. A part has no swizzle: its blocks of 8 columns are 128 bytes apart.
  TSR_DEVICE uint64_t describe(int slot, int part, int step) const {
    constexpr unsigned kRunsApart = Width, kBlocksApart = 8;  // in units of 16 bytes
    unsigned const first = descriptor_start(this);
    unsigned const offset = offsetof(Stage<Width>, parts) / 16 + (part * kRuns + 2 * step) * Width;
    return uint64_t(kBlocksApart) << 32 |
           (first + slot * unsigned(sizeof(Stage<Width>) / 16) + offset + (kRunsApart << 16));
  }
};

}  // namespace tsr::bf16
