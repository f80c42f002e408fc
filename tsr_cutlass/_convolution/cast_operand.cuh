// A product's first kernel. It casts B, the operand that is not the windows, into two FP16 parts,
// and makes any channels-last copy of the source.
#pragma once

#include "parts.cuh"
#include "presplit.cuh"

namespace tsr::convolution {

constexpr int kStageBytes = kFusedWidth * kLineBytes;

// B's parts lie as the stages take them: [part][tile of columns][stage][column], in swizzled lines.
TSR_DEVICE char* stages_of(ConvolutionParams const& params, int part, int tile) {
  int64_t const before = int64_t(part) * params.tiles_across + tile;
  return static_cast<char*>(params.cast.data) +
         before * (params.slice_depth / kPipelineDepth) * kStageBytes;
}

// Eight values along K of one column of B. The arrays are dense, so a run whose ends are evenly
// spaced is so throughout.
TSR_DEVICE void read_run(Dense const& b, float const* column, int k, float (&x)[8]) {
  int const step = b.is_filter ? b.w.filter.second : b.w.image.spatial[0];
  int const first = b.offset_of(k), last = b.offset_of(k + 7);
  if (column && last >= 0 && last - first == 7 * step) {
    float const* const from = column + first;
    if (step == 1 && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
      auto const run = *reinterpret_cast<Packed<float, 8> const*>(from);
      memcpy(x, &run, sizeof x);
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = from[i * step];
    return;
  }
#pragma unroll
  for (float& value : x) value = 0;
#pragma unroll 1
  for (int i = 0; i < 8 && column && first >= 0; ++i) {
    int const offset = b.offset_of(k + i);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      if (j == i && offset >= 0) x[j] = column[offset];
    }
  }
}

// A block casts eight columns of one part, with a scale for each. A warp takes a stage at a time.
TSR_DEVICE void cast_columns(ConvolutionParams const& params) {
  using splitting::Found;
  constexpr int kWarps = kCastThreads / 32, kHeld = 4;  // runs that a thread has in flight
  __shared__ float tops[kWarps][8];
  __shared__ Found found[kWarps][8];
  int const warp = threadIdx.x / 32, own = threadIdx.x % 32 / 4, run = threadIdx.x % 4;
  int const blocks = params.tiles_across * (kTile / 8), number = blockIdx.x / blocks;
  int const column = blockIdx.x % blocks * 8 + own;
  Part const part(params, number);
  Dense const b = part.b();
  float const* const from = column < params.n ? b.data() + column * b.across() : nullptr;
  int const stages = blocks_of(part.depth, kPipelineDepth);
  int64_t const slot = int64_t(number) * params.tiles_across * kTile + column;
  if (column % kTile >= kFusedWidth) {
    if (warp == 0 && run == 0) params.cast.roots[slot] = 0, params.profiles[slot] = {};
    return;
  }

  float held[kHeld][8];
  auto read = [&](int first) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      int const stage = first + i * kWarps, k = part.first_k + stage * kPipelineDepth + 8 * run;
      read_run(b, stage < stages ? from : nullptr, k, held[i]);
    }
  };
  float top = 0;
  int first = warp - kHeld * kWarps;
#pragma unroll 1
  while (first + kHeld * kWarps < stages) {
    read(first += kHeld * kWarps);
#pragma unroll
    for (auto const& x : held) top = splitting::top_of(x, top);
  }
  top = maximum(top, shuffle_xor(top, 1)), top = maximum(top, shuffle_xor(top, 2));
  if (run == 0) tops[warp][own] = top;
  __syncthreads();
  for (auto const& other : tops) top = maximum(top, other[own]);
  float const root = root_for(top, kScaledExponent);

  PartsParams form;
  form.lift = kLift, form.tiny = form.tinier = kSplitTiny / kLift;
  if (params.loading == kPresplit)
    form.lift = 1, form.tiny = kSplitTiny, form.tinier = kSplitTinier;
  Found all = {};
  char* const to = stages_of(params, number, column / kTile);
  // Backwards, since the last runs are still in registers and the others most likely in L2.
#pragma unroll 1
  while (first >= 0) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      int const stage = first + i * kWarps;
      if (stage >= stages) break;
      uint4 parts[3];  // high and low lie kMmaDepth apart
      splitting::split_run(form, held[i], inverse_root(root), all,
                           reinterpret_cast<__half*>(parts));
#pragma unroll
      for (int low = 0; low < 2; ++low) {
        unsigned const place = swizzle_128b(column % kTile, run / 2 * 16 + low * 8 + run % 2 * 4);
        *reinterpret_cast<uint4*>(to + int64_t(stage) * kStageBytes + place) = parts[2 * low];
      }
    }
    if ((first -= kHeld * kWarps) >= 0) read(first);
  }
  for (int lanes = 1; lanes < 4; lanes *= 2) {
    all.merge([&](auto field) { return shuffle_xor(all.*field, lanes); });
  }
  if (run == 0) found[warp][own] = all;
  __syncthreads();
  if (warp || run) return;
  for (int other = 1; other < kWarps; ++other) {
    all.merge([&](auto field) { return found[other][own].*field; });
  }
  all.top = __float_as_uint(top);
  params.cast.roots[slot] = root;
  params.profiles[slot] = splitting::profile_of(all, ~0u, root, part.depth);
}

// A block copies kCopySide pixels of as many channels.
TSR_DEVICE void copy_block(ConvolutionParams const& params, int block) {
  constexpr int kAtOnce = kCastThreads / kCopySide, kOwn = kCopySide / kAtOnce;
  static_assert(kOwn == kMmaDepth);
  __shared__ float square[kCopySide][kCopySide + 1];  // [pixel][channel]
  Windows const& w = params.windows;
  int const pixels = w.extents[0] * w.extents[1] * w.extents[2], pitch = params.copy.spatial[0];
  auto const [image, down, across] =
      tile_at(block, blocks_of(pixels, kCopySide), blocks_of(w.channels, kCopySide));
  int const pixel = down * kCopySide, channel = across * kCopySide;
  int const own = threadIdx.x % kCopySide, first = threadIdx.x / kCopySide;

  // The threads run along the source's contiguous axis.
  bool const is_last = w.source.second == 1;
  int const step = is_last ? w.channels : pixels;
  int const owns = is_last ? w.channels - channel : pixels - pixel;
  int const lines = own >= owns ? 0 : is_last ? pixels - pixel : w.channels - channel;
  float const* const from = w.source.data + image * w.source.first + own +
                            (is_last ? pixel * step + channel : channel * step + pixel);
  float values[kOwn];
#pragma unroll
  for (int i = 0, line = first; i < kOwn; ++i, line += kAtOnce) {
    values[i] = line < lines ? from[line * step] : 0;
  }
#pragma unroll
  for (int i = 0, line = first; i < kOwn; ++i, line += kAtOnce) {
    (is_last ? square[line][own] : square[own][line]) = values[i];
  }
  __syncthreads();

  int64_t const corner = int64_t(image) * params.copy.first + pixel * pitch + channel;
  if (params.loading == kPresplit) {
    int const line = threadIdx.x / 4, left = threadIdx.x % 4 * kOwn;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) values[i] = square[line][left + i];
    unsigned parts[kOwn];
    LineRecord const record = split_half_line(values, parts);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) square[line][left + i] = __uint_as_float(parts[i]);
    if (threadIdx.x % 2 == 0 && pixel + line < pixels && channel + left < pitch) {
      static_cast<LineRecord*>(params.records)[(corner + line * pitch + left) / 32] = record;
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0, line = first; i < kOwn; ++i, line += kAtOnce) {
    if (pixel + line < pixels && channel + own < pitch) {
      params.copy.data[corner + line * pitch + own] = square[line][own];
    }
  }
}

TSR_DEVICE void cast(ConvolutionParams const& params) {
  begin_kernel();
  clear_flags(params.flags);
  int const past = blockIdx.x - params.cast_blocks;
  past < 0 ? cast_columns(params) : copy_block(params, past);
}

}  // namespace tsr::convolution
