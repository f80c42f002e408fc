// Stores a product's sums: in the result, or with split-K as partial sums that `reduce` adds up.
#pragma once

#include "pipeline_store.cuh"
#include "windows.cuh"

namespace tsr::convolution {

// Where a part's sums go. Partial sums lie as [slice][column][row], with whole tiles of rows.
struct Destination {
  Part const& part;
  bool is_partial;
  float* data;
  int across;

  TSR_DEVICE explicit Destination(Part const& part)
      : part(part), is_partial(part.params.slices > 1) {
    ConvolutionParams const& p = part.params;
    across = is_partial ? p.tiles_down * kTile : part.result().across();
    data = is_partial ? p.partials + int64_t(part.slice) * p.n * across : part.result().data();
  }

  TSR_DEVICE int offset_of(int row) const {
    return is_partial ? row : part.result().offset_of(row);
  }

  TSR_DEVICE float const* bias() const { return is_partial ? nullptr : part.params.bias; }
};

// A thread's sums lie as in pipeline_store.cuh, but its two rows are `Apart`, which is 1 or 8. Sum
// i is multiplied by factor(i).
template <int Adjacent, int Apart, int Sums, class Factor>
TSR_DEVICE void scatter(ConvolutionParams const& params, Tile corner, float (&sums)[Sums],
                        Factor factor) {
  Part const part(params, corner.batch);
  Destination const to(part);
  int const t = opaque(threadIdx.x),
            row = corner.row + (Apart == 1 ? t / 4 * 2 : t / 32 * 16 + t % 32 / 4);
  int const first = corner.column + t % 4 * Adjacent, columns = params.n - first;
  int const offsets[] = {to.offset_of(row), to.offset_of(row + Apart)};
  float* const origin = to.data + int64_t(first) * to.across;

  // Calls act(column, sum of the first row, sum of the second) on every `step`-th column.
  auto for_columns = [&](int step, auto act) {
#pragma unroll
    for (int i = 0; i < Sums / 2; i += step) {
      int const group = i / Adjacent, own = i % Adjacent;
      act(4 * Adjacent * group + own, pipeline::sum_at<Adjacent>(0, group, own),
          pipeline::sum_at<Adjacent>(1, group, own));
    }
  };
#pragma unroll
  for (int i = 0; i < Sums; ++i) sums[i] *= factor(i);
  if (float const* const bias = to.bias()) {
    for_columns(1, [&](int column, int i, int j) {
      float const own = column < columns ? __ldg(bias + first + column) : 0;
      sums[i] += own, sums[j] += own;
    });
  }

  bool const pairs_rows = (offsets[0] & offsets[1]) < 0 ||
                          offsets[1] == offsets[0] + 1 && (offsets[0] | to.across) % 2 == 0;
  auto is_even = [](int offset) { return offset < 0 || offset % 2 == 0; };
  bool const pairs_columns =
      to.across == 1 && params.n % 2 == 0 && is_even(offsets[0]) && is_even(offsets[1]);
  auto store_pair = [](float* at, float x, float y) { *reinterpret_cast<float2*>(at) = {x, y}; };
  if (Apart == 1 && __all_sync(kWholeWarp, pairs_rows)) {
    int const count = offsets[0] < 0 ? 0 : columns;
    for_columns(1, [&](int column, int i, int j) {
      if (column < count) store_pair(origin + (offsets[0] + column * to.across), sums[i], sums[j]);
    });
    return;
  }
  int const counts[] = {offsets[0] < 0 ? 0 : columns, offsets[1] < 0 ? 0 : columns};
  if (__all_sync(kWholeWarp, pairs_columns)) {
    for_columns(2, [&](int column, int i, int j) {
      if (column < counts[0]) store_pair(origin + offsets[0] + column, sums[i], sums[i + 1]);
      if (column < counts[1]) store_pair(origin + offsets[1] + column, sums[j], sums[j + 1]);
    });
  } else {
    for_columns(1, [&](int column, int i, int j) {
      if (column < counts[0]) origin[offsets[0] + column * to.across] = sums[i];
      if (column < counts[1]) origin[offsets[1] + column * to.across] = sums[j];
    });
  }
}

// Adds the slices in FP64, in a fixed order. A thread takes four rows of a column, and a warp's
// lanes share out the slices in 2^log_sharers sets.
TSR_DEVICE void reduce(ConvolutionParams const& params) {
  int const width = 32 >> params.log_sharers, lane = threadIdx.x % 32;
  int const rows = params.tiles_down * kTile, entries = rows * params.n;
  int const entry = 4 * ((blockIdx.x * blockDim.x + threadIdx.x) / 32 * width + lane % width);
  int const column = entry / rows, row = entry % rows;
  begin_kernel();
  if (entry >= entries) return;
  double totals[4] = {};
  Dense const result = Part(params, 0).result();
  if (row < params.m) {  // the others may not have been written
#pragma unroll 4
    for (int slice = lane / width; slice < params.slices; slice += 1 << params.log_sharers) {
      float4 const x = __ldcs(reinterpret_cast<float4*>(params.partials + slice * entries + entry));
      totals[0] += x.x, totals[1] += x.y, totals[2] += x.z, totals[3] += x.w;
    }
  }
  float const bias = params.bias ? params.bias[column] : 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    for (int lanes = width; lanes < 32; lanes *= 2) totals[i] += shuffle_xor(totals[i], lanes);
    int const offset = result.offset_of(row + i);
    if (offset >= 0 && lane < width)
      result.data()[offset + column * result.across()] = totals[i] + bias;
  }
}

}  // namespace tsr::convolution
