// Messages between the blocks of a cluster. On GPUs without clusters, each block is one of size 1.
//
// A message is an asynchronous store (st.async) into another block's shared memory, which completes
// on an mbarrier there. A cluster barrier would also wait for every store to global memory in
// flight.
#pragma once

#include <cuda/ptx>

#include "common.cuh"

namespace tsr {

// Counts the bytes of one round of messages to a block.
using Mbarrier = uint64_t;

// The asm here has equivalents in cuda::ptx, but those change the cast's register allocation.
struct Cluster {
#if __CUDA_ARCH__ >= 900
  static TSR_DEVICE unsigned size() {
    unsigned blocks;
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
    return blocks;
  }

  // One thread calls this before `arrive`.
  static TSR_DEVICE void expect(Mbarrier& barrier, unsigned bytes) {
    asm volatile(
        "mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
        "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&barrier)),
        "r"(bytes)
        : "memory");
  }

  // Every thread calls both before the first `send`, so that all mbarriers are initialised by then.
  static TSR_DEVICE void arrive() {
    if (size() > 1) __cluster_barrier_arrive_relaxed();
  }
  static TSR_DEVICE void wait() {
    if (size() > 1) __cluster_barrier_wait();
  }

  // Writes a message of two or four words to `slot` in block `rank`.
  template <class Message>
  static TSR_DEVICE void send(unsigned rank, Message& slot, Message message, Mbarrier& barrier) {
    if (size() == 1) return void(slot = message);
    unsigned words[4];
    memcpy(words, &message, sizeof message);
    auto const& used = reinterpret_cast<unsigned (&)[sizeof message / 4]>(words);
    cuda::ptx::st_async(remote<unsigned>(&slot, rank), used, remote<Mbarrier>(&barrier, rank));
  }

  // Every thread waits until all of a round's messages have come.
  static TSR_DEVICE void receive(Mbarrier& barrier) {
    if (size() == 1) return __syncthreads();
    for (unsigned done = 0; !done;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(shared_address(&barrier))
          : "memory");
    }
  }

  // __cluster_map_shared_rank would compute a 64-bit generic address.
  template <class T>
  static TSR_DEVICE T* remote(void const* p, unsigned rank) {
    unsigned address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(p)), "r"(rank));
    return static_cast<T*>(__cvta_shared_to_generic(address));
  }
#else
  static TSR_DEVICE unsigned size() { return 1; }
  static TSR_DEVICE void expect(Mbarrier&, unsigned) {}
  static TSR_DEVICE void arrive() {}
  static TSR_DEVICE void wait() {}
  template <class Message>
  static TSR_DEVICE void send(unsigned, Message& slot, Message message, Mbarrier&) {
    slot = message;
  }
  static TSR_DEVICE void receive(Mbarrier&) { __syncthreads(); }
#endif

  // The size is a power of two.
  static TSR_DEVICE int log_size() { return 31 - __clz(size()); }
  static TSR_DEVICE unsigned rank() { return blockIdx.x & (size() - 1); }
};

}  // namespace tsr
