// Decoders of weights that take a byte each.
#pragma once

#include "cuda/kernels/formats/decoder.cuh"

namespace moefuse::cuda {

template <ScaleKind kScale>
class Decoder<DType::kF8E4M3, kScale> : public FloatScale {
 public:
  MOEFUSE_INLINE void set_scale(uint32_t bits, DType dtype) {
    scale_ = value_of(bits, dtype) * kWidenedFp8Gain;
  }

  MOEFUSE_INLINE uint32_t pair(const Codes& codes, uint32_t i) const {
    return scaled(widen_fp8_pair(codes.words[i / 2 % 2], i % 2));
  }
};

// In the last bits of the FP32 2^23, an unsigned byte adds itself to that. Flipping a signed
// byte's top bit adds 128 to it.
template <DType kCode, ScaleKind kScale>
requires(kCode == DType::kI8 || kCode == DType::kU8) class Decoder<kCode, kScale>
    : public FloatScale {
 public:
  MOEFUSE_INLINE uint32_t pair(const Codes& codes, uint32_t i) const {
    const uint32_t word = codes.words[i / 2 % 2] ^ (kCode == DType::kI8 ? 0x80808080U : 0);
    const auto value = [&](int byte) {
      return __uint_as_float(__byte_perm(word, 0x4B000000U, 0x7440 + byte)) - (0x1p23F + 128);
    };
    return scaled({value(i % 2 * 2), value(i % 2 * 2 + 1)});
  }
};

}  // namespace moefuse::cuda
