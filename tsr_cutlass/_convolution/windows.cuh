// Where a product's entries lie in its three arrays: see geometry.py. Offsets fit an int, and wrap
// harmlessly where they are outside an array.
#pragma once

#include "common.cuh"

namespace tsr::convolution {

constexpr int kOutside = -(1 << 30);  // a position that stays outside whatever is added to it

// Splits a number into its three coordinates, and returns what is left over.
TSR_DEVICE int unravel(int number, Divisor const (&extents)[3], int (&at)[3]) {
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    int const rest = uint64_t(unsigned(number)) * extents[axis].magic >> extents[axis].shift;
    at[axis] = number - rest * extents[axis].value, number = rest;
  }
  return number;
}

TSR_DEVICE unsigned offset_in(Strided const& x, unsigned first, unsigned second,
                              int const (&at)[3]) {
  unsigned offset = first * x.first + second * x.second;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) offset += unsigned(at[axis]) * x.spatial[axis];
  return offset;
}

// A pixel's share of a place in the source, or a group's. The place is their sum.
struct Place {
  unsigned offset;
  int at[3];

  TSR_DEVICE Place in_lane(int lane) const {
    auto from = [&](auto x) { return __shfl_sync(kWholeWarp, x, lane); };
    return {from(offset), {from(at[0]), from(at[1]), from(at[2])}};
  }
};

TSR_DEVICE bool is_inside(Windows const& w, Place const& pixel, Place const& group) {
  bool inside = true;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    inside &= unsigned(pixel.at[axis]) + group.at[axis] < w.extents[axis];
  }
  return inside;
}

struct Pixel {
  int image, at[3];
  bool exists;

  TSR_DEVICE Pixel(Phase const& phase, int number) : exists(number < phase.pixel_count) {
    image = unravel(number, phase.pixels, at);
  }

  TSR_DEVICE Place in_source(Windows const& w, Phase const& phase, Strided const& source) const {
    Place place;
#pragma unroll
    for (int i = 0; i < 3; ++i) place.at[i] = phase.origin[i] + at[i] * w.steps[i];
    place.offset = offset_in(source, image, 0, place.at);
    if (!exists) place.at[0] = kOutside;
    return place;
  }

  TSR_DEVICE int in_image(Windows const& w, Phase const& phase) const {
    return phase.image_offset + offset_in(w.image, image, 0, at);
  }
};

// kGroup channels at one tap.
struct Group {
  int channel, tap[3];
  int channels;  // from its first to the source's last. None, if the group is past the end

  TSR_DEVICE Group(Windows const& w, Phase const& phase, int number) {
    int const run = unravel(number >> w.log_run, phase.taps, tap);
    channel = kGroup * ((run << w.log_run) + (number & (1 << w.log_run) - 1));
    channels = w.channels - channel;
  }

  TSR_DEVICE Place in_source(Windows const& w, Strided const& source) const {
    Place place;
#pragma unroll
    for (int i = 0; i < 3; ++i) place.at[i] = tap[i] * w.dilations[i];
    place.offset = offset_in(source, 0, channel, place.at);
    return place;
  }

  TSR_DEVICE int in_filter(Windows const& w, Phase const& phase) const {
    return phase.filter_offset + offset_in(w.filter, 0, channel, tap);
  }
};

// The image or the filter, as a matrix with the product's columns.
struct Dense {
  Windows const& w;
  Phase const& phase;
  bool is_filter;

  TSR_DEVICE float* data() const { return is_filter ? w.filter.data : w.image.data; }
  TSR_DEVICE int across() const { return is_filter ? w.filter.first : w.image.second; }

  // Negative, if there is no such row.
  TSR_DEVICE int offset_of(int row) const {
    if (!is_filter) {
      Pixel const pixel(phase, row);
      return pixel.exists ? pixel.in_image(w, phase) : -1;
    }
    Group const group(w, phase, row / kGroup);
    int const own = row % kGroup;
    return own < group.channels ? group.in_filter(w, phase) + own * w.filter.second : -1;
  }
};

// One matrix of the GEMM's batch: a phase, over one slice of its K.
struct Part {
  ConvolutionParams const& params;
  Phase const& phase;
  int slice, first_k, depth;

  TSR_DEVICE Part(ConvolutionParams const& params, int number)
      : params(params),
        phase(params.phases[params.slices > 1 ? 0 : number]),
        slice(params.slices > 1 ? number : 0),
        first_k(slice * params.slice_depth) {
    int const k = params.windows.makes_filter ? phase.pixel_count : kGroup * phase.groups;
    depth = min(params.slice_depth, k - first_k);
  }

  TSR_DEVICE int rows() const {
    return params.windows.makes_filter ? kGroup * phase.groups : phase.pixel_count;
  }
  TSR_DEVICE Dense b() const { return {params.windows, phase, !params.windows.makes_filter}; }
  TSR_DEVICE Dense result() const {
    return {params.windows, phase, bool(params.windows.makes_filter)};
  }
};

}  // namespace tsr::convolution
