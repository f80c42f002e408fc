// What the split engines of both backends share.
#pragma once

#include "slices.cuh"

namespace tsr {

// Adds the slices of a listed tile with a compensated sum, and returns whether `total` then holds
// all of K. A block has `quads` fours of a thread's `Count` sums: that `part` of the tile's
// columns.
template <int Threads, int Count, class Sums>
TSR_DEVICE bool add_slices(SplitJob const& job, int listed, int slice, int part, int quads,
                           Sums& total) {
  constexpr int kQuads = Count / 4;
  auto slot = [&](int slice) {
    return Slot<Threads>(job.slices, (listed * job.slices.slices + slice) * kQuads + part * quads);
  };
  slot(slice).template store<Count>(total, quads);
  if (!arrives_last<Threads>(job.slices, listed * kMostParts + part)) return false;
  float rest[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) total[i] = rest[i] = 0;
#pragma unroll 1
  for (int slice = 0; slice < job.slices.slices; ++slice) {
    // Knuth's two-sum, since a slice may be larger than the total so far.
    auto take = [&](int i, float kept) {
      float const sum = total[i] + kept, taken = sum - total[i];
      rest[i] += (total[i] - (sum - taken)) + (kept - taken);
      total[i] = sum;
    };
    slot(slice).template load<Count>(take, quads);
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) total[i] += rest[i];
  return true;
}

}  // namespace tsr
