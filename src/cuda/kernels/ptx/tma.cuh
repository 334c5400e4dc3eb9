// Hopper's tensor memory accelerator, which copies a box of a tensor to shared memory.
#pragma once

#include "cuda/kernels/ptx/copy.cuh"

namespace moefuse::cuda {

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

}  // namespace moefuse::cuda
