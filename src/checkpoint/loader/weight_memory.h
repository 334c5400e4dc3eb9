#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

#include "moefuse/tensor.h"

namespace moefuse::checkpoint {

// `Tensor::empty`, on huge pages where the system offers them. Faulting gigabytes in by 4 KB pages
// takes several times longer than filling them.
inline Tensor allocate_weights(DType dtype, const Dims& shape, Device device = {}) {
  Tensor tensor = Tensor::empty(dtype, shape, device);
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = 2 << 20;
  void* start = tensor.data;
  std::size_t bytes = tensor.num_bytes();
  if (device == Device::cpu() && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
  return tensor;
}

}  // namespace moefuse::checkpoint
