// Loads and stores of a caller's values, in any of their dtypes.
#pragma once

#include "cuda/kernels/ptx/convert.cuh"

namespace moefuse::cuda {

constexpr int bytes_of(DType dtype) {
  if (dtype == DType::kI64) return 8;
  if (dtype == DType::kF8E8M0 || dtype == DType::kF8E4M3) return 1;
  return dtype == DType::kF16 || dtype == DType::kBF16 ? 2 : 4;
}

// `dtype` is apart from the matrix so that a caller who knows it can pass a constant.
MOEFUSE_INLINE char* address_of(const Matrix& matrix, DType dtype, int row, int column) {
  return static_cast<char*>(matrix.data) + (row * matrix.row_stride + column) * bytes_of(dtype);
}

MOEFUSE_INLINE float value_of(uint32_t bits, DType dtype) {
  if (dtype == DType::kF32) return __uint_as_float(bits);
  if (dtype != DType::kF8E8M0) return widen(bits, dtype);
  // An exponent alone, but that 0 is the subnormal 2^-127, and 255 is NaN and not infinity.
  const float power = __uint_as_float(max(bits << 23, 0x400000U));
  return fmaf(power, 0.0F, power);
}

MOEFUSE_INLINE float load_float(const char* address, DType dtype) {
  if (dtype == DType::kF32) return *reinterpret_cast<const float*>(address);
  if (dtype == DType::kF8E8M0) return value_of(static_cast<uint8_t>(*address), dtype);
  return value_of(*reinterpret_cast<const uint16_t*>(address), dtype);
}

MOEFUSE_INLINE float load_float(const Matrix& matrix, DType dtype, int row, int column) {
  return load_float(address_of(matrix, dtype, row, column), dtype);
}

MOEFUSE_INLINE float load_float(const Matrix& matrix, int row, int column) {
  return load_float(matrix, matrix.dtype, row, column);
}

MOEFUSE_INLINE int64_t load_integer(const Matrix& matrix, int64_t row, int column) {
  const int64_t index = row * matrix.row_stride + column;
  return matrix.dtype == DType::kI64 ? static_cast<const int64_t*>(matrix.data)[index]
                                     : static_cast<const int32_t*>(matrix.data)[index];
}

MOEFUSE_INLINE void store_integer(const Matrix& matrix, int64_t row, int column, int value) {
  const int64_t index = row * matrix.row_stride + column;
  if (matrix.dtype == DType::kI64) {
    static_cast<int64_t*>(matrix.data)[index] = value;
  } else {
    static_cast<int32_t*>(matrix.data)[index] = value;
  }
}

// `kCount` adjacent values as they lie in memory.
template <DType kType, int kCount>
struct Packed {
  static constexpr int kBytes = kCount * bytes_of(kType);

  // One or two wide loads if `kAligned`, and otherwise two bytes at a time.
  template <bool kAligned>
  static MOEFUSE_INLINE Packed load(const char* address) {
    if constexpr (kAligned) return *reinterpret_cast<const Packed*>(address);
    const auto* halves = reinterpret_cast<const uint16_t*>(address);
    Packed packed;
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) {
      packed.words[i] = halves[2 * i] | static_cast<uint32_t>(halves[2 * i + 1]) << 16;
    }
    return packed;
  }

  MOEFUSE_INLINE float operator[](int index) const {
    if constexpr (kType == DType::kF32) return __uint_as_float(words[index]);
    const float2 pair = widen_pair(words[index / 2], kType);
    return index % 2 == 0 ? pair.x : pair.y;
  }

  alignas(smaller(kBytes, 16)) uint32_t words[kBytes / 4];
};

template <int kWords>
MOEFUSE_INLINE void store_words(char* address, const uint32_t (&words)[kWords], bool aligned) {
  if (aligned) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      reinterpret_cast<uint4*>(address)[i / 4] = {words[i], words[i + 1], words[i + 2],
                                                  words[i + 3]};
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < 2 * kWords; ++i) {
    reinterpret_cast<uint16_t*>(address)[i] = words[i / 2] >> (16 * (i % 2));
  }
}

MOEFUSE_INLINE void store_eight(const Matrix& matrix, int row, int column, const float (&values)[8],
                                bool aligned) {
  char* address = address_of(matrix, matrix.dtype, row, column);
  if (matrix.dtype == DType::kF32) {
    uint32_t words[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i] = __float_as_uint(values[i]);
    store_words(address, words, aligned);
  } else {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = narrow_pair(values[2 * i], values[2 * i + 1], matrix.dtype);
    }
    store_words(address, words, aligned);
  }
}

}  // namespace moefuse::cuda
