// Asynchronous copies from global to shared memory, and hints to L2.
#pragma once

#include "cuda/kernels/ptx/sync.cuh"

namespace moefuse::cuda {

// Rows of 128 bytes, as wgmma reads them and the tensor memory accelerator writes them. A row's
// 16-byte vectors are permuted by its number, so that a column spans all the banks.
//
//   row 0:  0 1 2 3 4 5 6 7
//   row 1:  1 0 3 2 5 4 7 6
//   row 2:  2 3 0 1 6 7 4 5     and so on, with a period of eight rows
template <int kRows>
struct alignas(1024) SwizzledRows {
  static constexpr int kRowBytes = 128;
  static constexpr int kVectorsPerRow = kRowBytes / sizeof(uint4);

  MOEFUSE_INLINE const uint4& vector(uint32_t row, uint32_t index) const {
    return vectors[row][index ^ (row % 8)];
  }

  uint4 vectors[kRows][kVectorsPerRow];
};

// 16 bytes from L2, never from L1. L2 also fetches the next 128 bytes, which the next step wants.
MOEFUSE_INLINE void copy_vector_async(uint32_t destination, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(destination), "l"(source)
               : "memory");
}

MOEFUSE_INLINE void copy_async(float& destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&destination)),
               "l"(source)
               : "memory");
}

MOEFUSE_INLINE void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A group is the thread's copies since the last one ended.
MOEFUSE_INLINE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// For all but the last `kInFlight`.
template <int kInFlight>
MOEFUSE_INLINE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kInFlight) : "memory");
}

struct CachePolicy {
  uint64_t bits;

  // For data that is read once, so that it does not push the activations out of L2.
  static MOEFUSE_INLINE CachePolicy streaming() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy.bits));
    return policy;
  }

  // For data that is read again only after much else has passed through L2.
  static MOEFUSE_INLINE CachePolicy lasting() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy.bits));
    return policy;
  }

  static MOEFUSE_INLINE CachePolicy normal() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy.bits));
    return policy;
  }
};

// 16 bytes, or zeros if `source` is not `present`. L2 fetches one line around it, or two.
template <int kLines>
MOEFUSE_INLINE void copy_vector_async(uint32_t destination, const void* source, bool present) {
  const uint32_t bytes = present ? sizeof(uint4) : 0;
  if constexpr (kLines == 1) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination),
                 "l"(source), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(destination),
                 "l"(source), "r"(bytes)
                 : "memory");
  }
}

constexpr int kLineBytes = 128;
constexpr int kSectorBytes = 32;

MOEFUSE_INLINE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Leaves an aligned line undefined, which spares L2 from writing it back.
MOEFUSE_INLINE void discard_line(void* address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}

}  // namespace moefuse::cuda
