// Waiting and ordering: within a block, between blocks and between kernels.
#pragma once

#include "cuda/kernels/ptx/warp.cuh"

namespace moefuse::cuda {

MOEFUSE_INLINE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

MOEFUSE_INLINE uint32_t rank_in_cluster() {
  if constexpr (!kIsHopper) return 0;
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Only a hint: the numbers may have gaps, and a block may be moved while it runs.
MOEFUSE_INLINE uint32_t multiprocessor_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(index));
  return index;
}

// The same place in the shared memory of the cluster's block `rank`.
MOEFUSE_INLINE uint32_t address_in_block(const void* pointer, uint32_t rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// In ticks of 2^32 ns. A program that also waits for other GPUs defines a longer one.
#ifndef MOEFUSE_PATIENCE
#define MOEFUSE_PATIENCE 2
#endif

MOEFUSE_INLINE uint64_t nanoseconds() {
  uint64_t value;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(value));
  return value;
}

// Spins until `is_done()`. After 8 to 13 seconds it traps, so that a fault cannot hang the card.
template <typename Condition>
MOEFUSE_INLINE void spin_until(Condition is_done) {
  if (is_done()) return;
  const auto ticks = [] {
    uint32_t value;
    asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(value));
    return value;
  };
  const uint32_t start = ticks();
  while (!is_done()) {
    if (ticks() - start > MOEFUSE_PATIENCE) __trap();
  }
}

// compute-sanitizer's racecheck cannot see that one lane arrives for its warp. In the kernel on
// mma, letting each arrive for itself takes no longer.
constexpr int kWarpArrivals = kIsHopper ? 1 : kWarpSize;

// An mbarrier in shared memory. Arriving releases, and waiting acquires, within the block.
class Barrier {
 public:
  MOEFUSE_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  MOEFUSE_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // On this barrier's twin in the cluster's block `rank`, which may be this one.
  MOEFUSE_INLINE void arrive_in_block(uint32_t rank) {
    if constexpr (!kIsHopper) return arrive();
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank))
                 : "memory");
  }

  // After every lane's earlier reads and writes. It counts as `kWarpArrivals`.
  MOEFUSE_INLINE void arrive_as_warp() {
    __syncwarp();
    if (kWarpArrivals > 1 || lane_index() == 0) arrive();
  }

  // The phase also waits for `bytes` from the tensor memory accelerator.
  MOEFUSE_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's earlier asynchronous copies have landed.
  MOEFUSE_INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // Keeps the phase open until they have, and is no arrival. Some arrival must come after it.
  MOEFUSE_INLINE void await_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits until phase number `phase` is complete. Phase -1 is complete from the start.
  MOEFUSE_INLINE void wait(uint32_t phase) {
    spin_until([&] {
      uint32_t done;
      if constexpr (kIsHopper) {
        asm volatile(
            "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
            "  selp.u32 %0, 1, 0, p; }"
            : "=r"(done)
            : "r"(address()), "r"(phase % 2)
            : "memory");
      } else {
        asm volatile(
            "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
            "  selp.u32 %0, 1, 0, p; }"
            : "=r"(done)
            : "r"(address()), "r"(phase % 2)
            : "memory");
      }
      return done != 0;
    });
  }

  MOEFUSE_INLINE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Four values into the cluster's block `rank`, whose twin of `barrier` counts their bytes.
MOEFUSE_INLINE void store_in_block(uint32_t rank, float* place, const float* values,
                                   Barrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address_in_block(place, rank)),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]),
      "r"(address_in_block(&barrier, rank))
      : "memory");
}

// Carries one integer at a time from the first block of a pair to the second.
class Mailbox {
 public:
  MOEFUSE_INLINE void init() { delivered_.init(1); }

  // The last message must have been received.
  MOEFUSE_INLINE void send(int value) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
            address_in_block(&value_, 1)),
        "r"(value), "r"(address_in_block(&delivered_, 1))
        : "memory");
  }

  // For one thread.
  MOEFUSE_INLINE int receive(uint32_t number) {
    delivered_.arrive_expecting(sizeof(value_));
    delivered_.wait(number);
    return value_;
  }

 private:
  Barrier delivered_;
  int value_;
};

// For every thread of the cluster. Afterwards its blocks may use each other's barriers.
MOEFUSE_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Orders ordinary accesses to shared memory before those of wgmma and of the tensor memory
// accelerator, which go through the asynchronous proxy.
MOEFUSE_INLINE void fence_async_proxy() {
  if constexpr (kIsHopper) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// `__syncthreads` for `kThreads` of the block's threads. Id 0 is taken by `__syncthreads` itself.
template <int kId, int kThreads>
MOEFUSE_INLINE void sync_threads() {
  asm volatile("bar.sync %0, %1;" ::"n"(kId), "n"(kThreads) : "memory");
}

// The same, and whether `vote` holds in all of them.
template <int kId, int kThreads>
MOEFUSE_INLINE bool sync_threads_and_agree(bool vote) {
  uint32_t holds;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; bar.red.and.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(holds)
      : "n"(kId), "n"(kThreads), "r"(static_cast<int>(vote))
      : "memory");
  return holds != 0;
}

// Whoever then reads the sum with `load_acquire` sees all the writes that this thread has seen,
// including those of other warps that it waited for on a `Barrier`.
MOEFUSE_INLINE void add_release(uint32_t* counter, uint32_t amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

MOEFUSE_INLINE uint32_t load_acquire(const uint32_t* counter) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Both at once. Returns the count before the addition.
MOEFUSE_INLINE uint32_t add_acquire_release(uint32_t* counter, uint32_t amount) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(amount)
               : "memory");
  return before;
}

MOEFUSE_INLINE void wait_for_count(const uint32_t* counter, uint32_t count) {
  spin_until([&] { return load_acquire(counter) >= count; });
}

// The same orderings, between GPUs.
MOEFUSE_INLINE void fence_for_peers() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

MOEFUSE_INLINE void store_release_to_peers(uint32_t* flag, uint32_t value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

MOEFUSE_INLINE uint32_t load_acquire_from_peers(const uint32_t* flag) {
  uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

// Lets the stream's next kernel set itself up while this one runs.
MOEFUSE_INLINE void let_next_kernel_start() {
  if constexpr (kIsHopper) asm volatile("griddepcontrol.launch_dependents;");
}

// Returns when the stream's earlier kernels are complete and their writes visible. No access to
// global memory, other than a prefetch, may come before it. Only on Hopper does a kernel start
// early.
MOEFUSE_INLINE void wait_for_earlier_kernels() {
  if constexpr (kIsHopper) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Moves registers between warpgroups. Every warp of the group must call it.
template <int kRegisters>
MOEFUSE_INLINE void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
MOEFUSE_INLINE void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace moefuse::cuda
