// MXFP4 weights as e5m2, which holds a code times any of 27 powers of two exactly.
#pragma once

#include "cuda/kernels/formats/decoder.cuh"

namespace moefuse::cuda {

// A level is such a power, counted from the lowest, at which 0.5 is e5m2's least normal value.
constexpr uint32_t kUnitLevel = 13;
constexpr uint32_t kTopLevel = 26;

constexpr uint32_t kMagnitudeBits = 0x77777777U;

// Turns codes into e5m2 at one level, and into zeros if there is no such level.
class E5m2Decoder {
 public:
  MOEFUSE_INLINE explicit E5m2Decoder(uint32_t level)
      : mask_(level <= kTopLevel ? kMagnitudeBits : 0) {
    const uint32_t upper = level * 0x04040404U + 0x12100E0CU;
    // 0.5, 1 and 1.5 are a quarter of 2, 4 and 6.
    magnitudes_ = {__byte_perm(upper - 0x08080808U, 0, 0x3204), upper};
  }

  // A word's first four codes, and its last four.
  MOEFUSE_INLINE uint2 operator()(uint32_t codes) const {
    constexpr uint32_t kSigns = 0x80808080U;
    const uint32_t indices = codes & mask_;
    // It has the even codes' signs at the top of its bytes, where `codes` has the odd ones'.
    const uint32_t even = codes * 16;
    return {
        mask_and_set(__byte_perm(even, codes, 0x5140), kSigns, look_up_bytes(magnitudes_, indices)),
        mask_and_set(__byte_perm(even, codes, 0x7362), kSigns,
                     look_up_bytes(magnitudes_, indices >> 16))};
  }

  // Has a magnitude's bit if it turns one of these codes into a zero that it is not.
  MOEFUSE_INLINE uint32_t lost_bits(const Codes& codes) const {
    return (codes.words[0] | codes.words[1] | codes.words[2] | codes.words[3]) & ~mask_;
  }

 private:
  uint32_t mask_;
  // The bytes of 0, 0.5, 1 and 1.5, and of 2, 3, 4 and 6.
  uint2 magnitudes_;
};

}  // namespace moefuse::cuda
