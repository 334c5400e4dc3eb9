// Decoders of weights that take a byte each.
#pragma once

#include "cuda/kernels/formats/decoder.cuh"

namespace moefuse::cuda {

template <bool kLongScale>
class Decoder<DType::kF8E4M3, kLongScale> : public FloatScale {
 public:
  MOEFUSE_INLINE uint32_t pair(const Codes& codes, int i) const {
    return scaled(widen_fp8_pair(codes.words[i / 2], i % 2));
  }
};

}  // namespace moefuse::cuda
