// Phases within one launch: blocks share out some items, and then wait until all are done.
//
// An item goes to whichever block asks next. So a block only waits for others that are already
// running, and a grid that is not all resident cannot deadlock.
#pragma once

#include "common.cuh"

namespace tsr {

// A word that starts at zero. It counts the items taken and those done, and has one flag.
struct Progress {
  using Word = unsigned long long;
  static constexpr int kBits = 31;
  static constexpr Word kCount = (1ull << kBits) - 1, kFlag = 1ull << 2 * kBits;
  Word word;

  // By one thread. A number past the last item means that none is left.
  TSR_DEVICE int take() { return atomicAdd(&word, 1) & kCount; }

  TSR_DEVICE void raise_flag() { atomicOr(&word, kFlag); }

  // By one thread, after a barrier. What its block has written becomes visible to all that `await`.
  TSR_DEVICE Word report(int done, bool takes = false) {
    if (done) __threadfence();
    return atomicAdd(&word, (Word(done) << kBits) + takes) + (Word(done) << kBits);
  }

  // By one thread, before a barrier. `seen` is an earlier state. Returns the flag.
  TSR_DEVICE bool await(int items, Word seen = 0) {
    while ((seen >> kBits & kCount) < items) seen = *const_cast<Word volatile*>(&word);
    __threadfence();
    return seen & kFlag;
  }
};

// A call's first kernel has no zeroed workspace for its Progress, and a memset would cost a launch.
// So it borrows one of these, and leaves it zeroed.
struct Borrowed {
  Progress phases[2];
  unsigned departed;
};

// The most kernels that run at once. Each borrows under the address of its own workspace.
constexpr int kBorrowers = 128;
__device__ Progress::Word borrowers[kBorrowers];
__device__ Borrowed borrowed[kBorrowers];

// By a warp of each block. The grid's first block claims a place, and the others wait for that.
TSR_DEVICE int borrow(void const* workspace) {
  auto const key = reinterpret_cast<Progress::Word>(workspace);
  int const lane = threadIdx.x % 32;
  int place = -1;
  if (blockIdx.x == 0) {
    if (lane == 0) {
      for (place = 0; atomicCAS(borrowers + place, 0, key);) place = (place + 1) % kBorrowers;
    }
  } else {
    do {
#pragma unroll
      for (int i = lane; i < kBorrowers; i += 32)
        if (const_cast<Progress::Word volatile*>(borrowers)[i] == key) place = i;
    } while (!__any_sync(kWholeWarp, place >= 0));
  }
  __threadfence();
  return __reduce_max_sync(kWholeWarp, place);
}

// By one thread of each of the `blocks` that may be the last to use it.
TSR_DEVICE void give_back(int place, int blocks) {
  if (atomicAdd(&borrowed[place].departed, 1) != blocks - 1) return;
  borrowed[place] = {};
  __threadfence();
  atomicExch(borrowers + place, 0);
}

}  // namespace tsr
