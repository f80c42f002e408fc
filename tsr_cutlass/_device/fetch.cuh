// Copies into shared memory that take no registers while they are under way.
#pragma once

#include "common.cuh"

namespace tsr {

// Read anew at each call, so that it takes no register in between.
TSR_DEVICE unsigned own_thread() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

TSR_DEVICE int own_lane() { return own_thread() % 32; }

// With `inside` false it writes zeros.
template <int Bytes>
TSR_DEVICE void fetch(void* to, void const* from, bool inside = true) {
  unsigned const place = __cvta_generic_to_shared(to), read = inside ? Bytes : 0;
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(place), "l"(from), "r"(read)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(place), "l"(from), "r"(read),
                 "n"(Bytes)
                 : "memory");
  }
}

}  // namespace tsr
