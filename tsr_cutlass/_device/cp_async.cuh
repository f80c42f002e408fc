// cp.async: copies from global to shared memory that hold no registers while they are in flight.
// Copies of 16 bytes bypass L1.
#pragma once

#include "common.cuh"

namespace tsr {

// Reads the first `read` bytes, and fills the rest with zeros. `to` is a shared_address.
template <int Bytes>
TSR_DEVICE void cp_async_partial(unsigned to, void const* from, unsigned read) {
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(read)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(read),
                 "n"(Bytes)
                 : "memory");
  }
}

// Writes zeros unless `inside`.
template <int Bytes>
TSR_DEVICE void cp_async(void* to, void const* from, bool inside = true) {
  cp_async_partial<Bytes>(shared_address(to), from, inside ? Bytes : 0);
}

// Writes zeros unless index < count.
template <int Bytes>
TSR_DEVICE void cp_async_if_less(unsigned to, void const* from, int index, int count) {
  if constexpr (Bytes == 16) {
    asm volatile(
        "{ .reg .pred p; setp.le.s32 p, %2, %3; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::
            "r"(to),
        "l"(from), "r"(count), "r"(index)
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred p; setp.le.s32 p, %2, %3; cp.async.ca.shared.global [%0], [%1], %4, p; }" ::
            "r"(to),
        "l"(from), "r"(count), "r"(index), "n"(Bytes)
        : "memory");
  }
}

TSR_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Groups` of this thread's committed groups are still in flight.
template <int Groups>
TSR_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Groups) : "memory");
}

}  // namespace tsr
