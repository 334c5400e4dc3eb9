#include <gtest/gtest.h>

#include <bitset>
#include <random>

#include "core/argument.h"

namespace moefuse {
namespace {

constexpr int kBytes = 512;

struct Sample {
  Tensor tensor;
  std::bitset<kBytes> touched;
};

Sample random_view(std::byte* buffer, std::mt19937& random) {
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  const DType dtype = between(0, 1) == 0 ? DType::kF16 : DType::kF32;
  const std::int64_t element = size_of(dtype);
  const std::int64_t offset = kBytes / 2 + between(-8, 8) * element;
  Sample sample{Tensor::view(buffer + offset, dtype, {between(0, 5), between(0, 4)}), {}};
  Tensor& tensor = sample.tensor;
  tensor.strides[0] = between(-9, 9);
  for (std::int64_t row = 0; row < tensor.shape[0]; ++row) {
    for (std::int64_t byte = 0; byte < tensor.shape[1] * element; ++byte) {
      sample.touched.set(offset + row * tensor.strides[0] * element + byte);
    }
  }
  if (tensor.shape[0] == 1 && between(0, 1) == 0) tensor = tensor[0];
  return sample;
}

TEST(Overlap, AgreesWithMarkingEveryByte) {
  std::array<std::byte, kBytes> buffer{};
  std::mt19937 random(1);
  for (int trial = 0; trial < 200000; ++trial) {
    const Sample first = random_view(buffer.data(), random);
    const Sample second = random_view(buffer.data(), random);
    ASSERT_EQ(overlaps(first.tensor, second.tensor), (first.touched & second.touched).any())
        << "trial " << trial;
  }
}

}  // namespace
}  // namespace moefuse
