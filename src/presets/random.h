// Seeded random tensors on the CPU. An element depends on the seed and its index alone, and no
// maths library is involved, so the values are the same on every machine and thread count.
#pragma once

#include <cstdint>

#include "moefuse/tensor.h"

namespace moefuse::checkpoint {

// The standard deviation of what `fill_bell_fp8` writes, which then spans e4m3's range.
inline constexpr float kFp8Deviation = 128.0F;

// Draw number `index` of the sequence `seed`.
std::uint64_t random_bits(std::uint64_t seed, std::uint64_t index);

// These fill packed tensors. Bell-shaped values have mean 0, and stay within 3.5 deviations.
void fill_bell_bf16(const Tensor& tensor, std::uint64_t seed, float deviation);
void fill_bell_fp8(const Tensor& tensor, std::uint64_t seed);
void fill_uniform_f32(const Tensor& tensor, std::uint64_t seed, float low, float high);

// BF16 hidden states of deviation 1. Those for fewer tokens are a prefix of those for more.
Tensor random_hidden_states(std::int64_t tokens, std::int64_t width, std::uint64_t seed);

}  // namespace moefuse::checkpoint
