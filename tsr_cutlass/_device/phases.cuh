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

  static TSR_DEVICE int done(Word seen) { return seen >> kBits & kCount; }

  // By one thread. A number past the last item means that none is left.
  TSR_DEVICE int take() { return atomicAdd(&word, 1) & kCount; }

  TSR_DEVICE void raise_flag() { atomicOr(&word, kFlag); }

  // By one thread, after a barrier. What its block has written becomes visible to all that `await`.
  TSR_DEVICE Word report(int items, bool takes = false) {
    Word const added = Word(items) << kBits;
    if (items) asm volatile("fence.acq_rel.gpu;" ::: "memory");
    return atomicAdd(&word, added + takes) + added;
  }

  // By one thread, before a barrier. Returns the flag.
  TSR_DEVICE bool await(int items) const {
    Word seen;
    do {
      seen = load_acquire(&word);
    } while (done(seen) < items);
    return seen & kFlag;
  }

  static TSR_DEVICE Word load_acquire(Word const* from) {
    Word value;
    asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
    return value;
  }
};

// A call's first kernel has no zeroed workspace for its Progress, and a memset would cost a launch.
// So it borrows one of these under the address of its own workspace, and leaves it zeroed.
constexpr int kBorrowers = 128;  // the most kernels that a GPU runs at once
__device__ Progress::Word borrowers[kBorrowers];
__device__ Progress borrowed[kBorrowers];

// By one thread of the grid's first block.
TSR_DEVICE void borrow(void const* workspace) {
  auto const key = reinterpret_cast<Progress::Word>(workspace);
  for (int place = 0; atomicCAS(borrowers + place, 0, key);) place = (place + 1) % kBorrowers;
  __threadfence();
}

// By a whole warp. Returns the place in `borrowed`, once the first block has one.
TSR_DEVICE int find_borrowed(void const* workspace) {
  auto const key = reinterpret_cast<Progress::Word>(workspace);
  for (int first = 0;; first = (first + 32) % kBorrowers) {
    bool const is_ours = Progress::load_acquire(borrowers + first + threadIdx.x % 32) == key;
    if (unsigned const found = __ballot_sync(kWholeWarp, is_ours)) {
      __syncwarp();
      return first + __ffs(found) - 1;
    }
  }
}

// By the last thread to use it.
TSR_DEVICE void give_back(int place) {
  borrowed[place] = {};
  __threadfence();
  atomicExch(borrowers + place, 0);
}

}  // namespace tsr
