#pragma once

#include <cmath>
#include <cstring>
#include <random>

#include "math/formats.h"
#include "moefuse/tensor.h"

namespace moefuse::test {

inline constexpr std::array kGgufFormats = {DType::kGgufQ8_0, DType::kGgufQ4_0, DType::kGgufQ4_K,
                                            DType::kGgufQ5_K, DType::kGgufQ6_K, DType::kGgufMxfp4};

// Sets a block's floating-point scales so that random codes give weights of about `size`.
inline void set_scales(DType format, std::uint8_t* block, float size) {
  const auto set = [&](int at, float scale) {
    const std::uint16_t code = math::float_to_f16(scale);
    std::memcpy(block + at, &code, sizeof(code));
  };
  switch (format) {
    case DType::kGgufQ8_0:
      return set(0, size / 74);
    case DType::kGgufQ4_0:
      return set(0, size / 5);
    case DType::kGgufQ4_K:
      set(0, size / 260);
      return set(2, 7.5F * size / 260);
    case DType::kGgufQ5_K:
      set(0, size / 520);
      return set(2, 15.5F * size / 520);
    case DType::kGgufQ6_K:
      return set(208, size / 1400);
    default:
      block[0] = 127 + std::ilogb(size / 2);
  }
}

// [experts, rows, columns] weights, of a size that keeps a product's deviation near its input's.
inline Tensor random_blocks(DType format, int experts, int rows, int columns, unsigned seed) {
  Tensor blocks = Tensor::empty(format, {experts, rows, columns / values_per_element(format)});
  std::mt19937 generator(seed);
  auto* bytes = static_cast<std::uint8_t*>(blocks.data);
  for (std::int64_t i = 0; i < blocks.num_bytes(); i += size_of(format)) {
    for (std::int64_t j = 0; j < size_of(format); ++j) bytes[i + j] = generator();
    const float spread = std::uniform_real_distribution(0.5F, 1.5F)(generator);
    set_scales(format, bytes + i, spread / std::sqrt(static_cast<float>(columns)));
  }
  return blocks;
}

}  // namespace moefuse::test
