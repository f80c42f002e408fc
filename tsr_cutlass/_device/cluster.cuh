// The blocks that cast one panel together: a cluster on Hopper, or one block alone.
//
// They talk by asynchronous stores into each other's shared memory. A cluster's barrier would wait
// for every store to global memory that is under way.
#pragma once

#include "common.cuh"

namespace tsr::casting {

// Counts the bytes of one round of messages to a block.
using Bell = uint64_t;

struct Team {
  static TSR_DEVICE unsigned size() {
    unsigned blocks = 1;
#if __CUDA_ARCH__ >= 900
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
#endif
    return blocks;
  }

  // The size is a power of two.
  static TSR_DEVICE int log_size() { return 31 - __clz(size()); }
  static TSR_DEVICE unsigned member() { return blockIdx.x & (size() - 1); }

  // By one thread, before `arrive`.
  static TSR_DEVICE void expect(Bell& bell, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
        "fence.mbarrier_init.release.cluster;" ::"r"(local(&bell)),
        "r"(bytes)
        : "memory");
#endif
  }

  // No block may be sent anything until it has set its bells. Every thread calls both of these.
  static TSR_DEVICE void arrive() {
#if __CUDA_ARCH__ >= 900
    if (size() > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }
  static TSR_DEVICE void await_all() {
#if __CUDA_ARCH__ >= 900
    if (size() > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

  // Writes `message` to a member's `slot`. It has two or four words.
  template <class Message>
  static TSR_DEVICE void send(unsigned member, Message& slot, Message message, Bell& bell) {
    if (size() == 1) {
      slot = message;
      return;
    }
#if __CUDA_ARCH__ >= 900
    unsigned words[4];
    memcpy(words, &message, sizeof message);
    unsigned const to = remote(&slot, member), rings = remote(&bell, member);
    if constexpr (sizeof message == 8) {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2, %3}, [%1];" ::
              "r"(to),
          "r"(rings), "r"(words[0]), "r"(words[1])
          : "memory");
    } else {
      static_assert(sizeof message == 16);
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, "
          "[%1];" ::"r"(to),
          "r"(rings), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
          : "memory");
    }
#endif
  }

  // Until a round's messages have all come. Every thread calls it.
  static TSR_DEVICE void receive(Bell& bell) {
    if (size() == 1) return __syncthreads();
#if __CUDA_ARCH__ >= 900
    for (unsigned rung = 0; !rung;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
          : "=r"(rung)
          : "r"(local(&bell))
          : "memory");
    }
#endif
  }

 private:
  static TSR_DEVICE unsigned local(void const* p) { return __cvta_generic_to_shared(p); }

  static TSR_DEVICE unsigned remote(void const* p, unsigned member) {
    unsigned address = 0;
#if __CUDA_ARCH__ >= 900
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(local(p)), "r"(member));
#endif
    return address;
  }
};

}  // namespace tsr::casting
