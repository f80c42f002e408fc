// The loop that feeds pipeline_sm90.cuh, and the way of loading windows that takes any strides,
// padding and channel count.
#pragma once

#include "pipeline_sm90.cuh"
#include "windows.cuh"

namespace tsr::convolution {

using namespace pipeline;

constexpr int kBoxes = kTile / kLine;
static_assert(kLine == 4 * kGroup);

// A warp copies one box: 32 pixels by four groups, with a line for each channel. A lane brings the
// pixel with its own number, and the group lane % 4.
TSR_DEVICE void gather_box(Windows const& w, Place const& pixel, Place const& group, int channels,
                           unsigned box) {
  int const lane = threadIdx.x % 32;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    Place const own = group.in_lane(j);
    int const all = __shfl_sync(kWholeWarp, channels, j);
    int const count = is_inside(w, pixel, own) ? all : 0;
    float const* const from = w.source.data + (pixel.offset + own.offset);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      cp_async_if_less<4>(box + swizzle_128b(kGroup * j + i, lane),
                          from + int64_t(i) * w.source.second, i, count);
    }
  }
}

// One box of an item's rows, through all of its stages.
struct BoxGatherer {
  Windows const& w;
  Phase const& phase;
  Place pixel, group;
  int channels;

  TSR_DEVICE BoxGatherer(Part const& part, int row) : w(part.params.windows), phase(part.phase) {
    w.makes_filter ? take_groups(row) : take_pixels(row);
  }

  TSR_DEVICE void take_pixels(int first) {
    pixel = Pixel(phase, first + threadIdx.x % 32).in_source(w, phase, w.source);
  }

  TSR_DEVICE void take_groups(int first) {
    Group const own(w, phase, first / kGroup + threadIdx.x % 4);
    group = own.in_source(w, w.source), channels = own.channels;
  }

  TSR_DEVICE void gather(int k, float* box) {
    w.makes_filter ? take_pixels(k) : take_groups(k);
    gather_box(w, pixel, group, channels, shared_address(box));
  }
};

// The loading warps' loop over `count` items, of which tile_of(i) gives the i-th. It pads each with
// zeros to a multiple of `Granule` stages. start(part, corner) returns what fills a stage:
// fill(slot, stage, k), which gives the bytes that it has asked of the bulk copy engine.
template <int Granule, bool UsesCpAsync, class Stages, class Count, class TileOf, class Start>
TSR_DEVICE void load_items(ConvolutionParams const& params, Stages& shared, Count const& count,
                           TileOf tile_of, Start start) {
  auto announce = [&](int slot, unsigned bytes, bool ends) {
    if (UsesCpAsync) return shared.announce(params, slot, bytes, ends);
    if (threadIdx.x % 32 == 0) shared.loaded[slot].arrive_and_expect_tx(bytes);
  };
  constexpr int kSlots = std::extent_v<decltype(shared.stages)>;
  bool const leads = threadIdx.x == 32 * kLoader;
  PipelineState<kSlots> at;
  unsigned taken = 0;
  for (int item = blockIdx.x; item < count; item += gridDim.x) {
    int const index = tile_of(item);
    Tile corner = tile_at(params, index);
    corner.row *= kTile, corner.column *= kTile;
    Part const part(params, corner.batch);
    if (corner.row >= part.rows()) continue;
    int const stages = Granule * blocks_of(part.depth, Granule * kPipelineDepth);
    if (leads) shared.items[taken % shared.kItems] = {corner, part.slice, stages, index};
    ++taken;
    auto fill = start(part, corner);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, at = at.next()) {
      shared.free[at.slot].wait(at.phase ^ 1);
      unsigned const bytes = fill(at.slot, stage, part.first_k + stage * kPipelineDepth);
      announce(at.slot, bytes, false);
    }
  }
  shared.free[at.slot].wait(at.phase ^ 1);
  if (leads) shared.items[taken % shared.kItems].stages = 0;
  announce(at.slot, 0, true);
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace tsr::convolution
