// Asynchronous copies from global to shared memory, and hints to L2.
#pragma once

#include "cuda/kernels/ptx/sync.cuh"

namespace moefuse::cuda {

// Rows of 128 bytes in the layout that wgmma reads and the tensor memory accelerator writes: the
// 16-byte vectors of a row are permuted by its number, so that a column spans all the banks.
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

struct CachePolicy {
  uint64_t bits;

  // For data that is read once, so that it does not push the activations out of L2.
  static MOEFUSE_INLINE CachePolicy streaming() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy.bits));
    return policy;
  }

  static MOEFUSE_INLINE CachePolicy normal() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy.bits));
    return policy;
  }
};

// The first element of a box in a tensor map of three axes.
struct BoxOrigin {
  int byte;
  int row;
  int matrix;
};

// Counts the whole box's bytes on `barrier`, with zeros for what lies outside the tensor.
MOEFUSE_INLINE void load_box(uint32_t destination, const TensorMapBytes& map, BoxOrigin origin,
                             Barrier& barrier, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(&map), "r"(origin.byte), "r"(origin.row), "r"(origin.matrix), "r"(barrier.address()),
      "l"(policy.bits)
      : "memory");
}

// The same, into both blocks of a pair and onto both their barriers, with one read of L2.
MOEFUSE_INLINE void load_box_for_pair(uint32_t destination, const TensorMapBytes& map,
                                      BoxOrigin origin, Barrier& barrier, CachePolicy policy) {
  constexpr uint16_t kBothBlocks = 0b11;
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
          destination),
      "l"(&map), "r"(origin.byte), "r"(origin.row), "r"(origin.matrix), "r"(barrier.address()),
      "h"(kBothBlocks), "l"(policy.bits)
      : "memory");
}

MOEFUSE_INLINE void prefetch_box(const TensorMapBytes& map, BoxOrigin origin) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(origin.byte), "r"(origin.row), "r"(origin.matrix));
}

MOEFUSE_INLINE void prefetch_map(const TensorMapBytes& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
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
