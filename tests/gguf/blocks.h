#pragma once

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "core/format.h"
#include "math/formats.h"
#include "moefuse/tensor.h"

namespace moefuse::test {

inline std::vector<DType> gguf_formats() {
  std::vector<DType> codes;
  for (const Format& format : kFormats) {
    if (is_gguf(format.code)) codes.push_back(format.code);
  }
  return codes;
}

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
    case DType::kGgufQ4_1:
      set(0, size / 5);
      return set(2, -7.5F * size / 5);
    case DType::kGgufQ5_0:
      return set(0, size / 9);
    case DType::kGgufQ5_1:
      set(0, size / 9);
      return set(2, -15.5F * size / 9);
    case DType::kGgufQ2_K:
      set(80, size / 14);
      return set(82, 1.5F * size / 14);
    case DType::kGgufQ3_K:
      return set(108, size / 44);
    case DType::kGgufIQ4_NL:
      return set(0, size / 68);
    case DType::kGgufIQ4_XS:
      return set(0, size / 1250);
    case DType::kGgufIQ3_S:
    case DType::kGgufIQ3_XXS:
      return set(0, size / 140);
    case DType::kGgufIQ2_S:
    case DType::kGgufIQ2_XS:
    case DType::kGgufIQ2_XXS:
      return set(0, size / 50);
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
