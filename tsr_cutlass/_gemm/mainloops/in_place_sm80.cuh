// The double-buffered loop over in_place.cuh's stages. Every warp loads, converts and multiplies.
#pragma once

#include "in_place.cuh"
#include "mma.cuh"

namespace tsr::in_place {

template <int Parts>
struct Feed {
  struct SharedStorage {
    Part parts[Parts];
    Stage stages[2][2];  // the one in use and the next, each of A and of B
  };

  SharedStorage& shared;
  Source<kThreads> const a, b;
  int const end;  // of K, counted from the sources' first
  int buffer = 0;

  // Starts to fetch the stage at `k`, for the next call of `advance`.
  TSR_DEVICE void fetch(int k) {
    buffer ^= 1;
    a.fetch(shared.stages[buffer][0], k, end), b.fetch(shared.stages[buffer][1], k, end);
    cp_async_commit();
  }

  // Puts B's parts for the fetched stage into shared memory, and returns A's values. The stage at
  // `next` follows.
  template <class Convert>
  TSR_DEVICE Stage const& advance(int next, Convert&& convert, int columns = kTile) {
    Stage const &of_a = shared.stages[buffer][0], &of_b = shared.stages[buffer][1];
    cp_async_wait<0>();
    __syncthreads();
    fetch(next);
    if (threadIdx.x % kTile < columns) convert_columns<kThreads>(b.x, of_b, shared.parts, convert);
    __syncthreads();
    return of_a;
  }

  // Afterwards the shared memory is free.
  TSR_DEVICE void stop() {
    cp_async_wait<0>();
    __syncthreads();
  }
};

// One step of one part of B, for two blocks of 8 columns.
TSR_DEVICE void load_columns(Part const& part, int step, int first, unsigned (&b)[4]) {
  unsigned const lane = threadIdx.x % 32;
  asm volatile(
      "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
      : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
      : "r"(shared_address(&part[2 * step + lane / 8 % 2][first + lane / 16 * 8 + lane % 8]))
      : "memory");
}

}  // namespace tsr::in_place
