// The library's conversions and the reference's are written apart, and must agree on every code.
#include "math/formats.h"

#include <cmath>

#include "reference/numbers.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

template <typename Code>
double reference_value(DType dtype, Code code) {
  return values_of(Tensor::view(&code, dtype, {1}))(0, 0);
}

template <typename Code>
void expect_decodes_every_code(DType dtype, float (*decode)(Code)) {
  for (int code = 0; code <= std::numeric_limits<Code>::max(); ++code) {
    const double expected = reference_value<Code>(dtype, code);
    const float value = decode(code);
    ASSERT_TRUE(std::isnan(expected)
                    ? std::isnan(value)
                    : value == expected && std::signbit(value) == std::signbit(expected))
        << code << " gives " << value << ", not " << expected;
  }
}

// At each value, and at and on both sides of the midpoint between it and the next.
template <typename Code>
void expect_rounds_to_nearest_even(float (*decode)(Code), Code (*encode)(float), int largest) {
  const int sign_bit = std::numeric_limits<Code>::max() / 2 + 1;
  for (int code = 0; code < largest; ++code) {
    const float low = decode(code);
    const float high = decode(code + 1);
    const float middle = low + (high - low) / 2;
    ASSERT_EQ(encode(low), code);
    ASSERT_EQ(encode(-low), code + sign_bit);
    ASSERT_EQ(encode(std::nextafter(middle, low)), code);
    ASSERT_EQ(encode(middle), code + code % 2);
    ASSERT_EQ(encode(std::nextafter(middle, high)), code + 1);
  }
}

TEST(Formats, KnownCodes) {
  EXPECT_EQ(reference_value<std::uint8_t>(DType::kF8E4M3, 0x01), 0x1p-9);
  EXPECT_EQ(reference_value<std::uint8_t>(DType::kF8E4M3, 0xB9), -1.125);
  EXPECT_EQ(reference_value<std::uint8_t>(DType::kF8E4M3, 0x7E), 448);
  EXPECT_TRUE(std::isnan(reference_value<std::uint8_t>(DType::kF8E4M3, 0x7F)));
  EXPECT_EQ(reference_value<std::uint16_t>(DType::kF16, 0x0001), 0x1p-24);
  EXPECT_EQ(reference_value<std::uint16_t>(DType::kF16, 0x7BFF), 65504);
  EXPECT_EQ(reference_value<std::uint16_t>(DType::kF16, 0xFC00), -kInf);
  EXPECT_EQ(reference_value<std::uint16_t>(DType::kBF16, 0x4049), 3.140625);
}

TEST(Formats, DecodeEveryCode) {
  expect_decodes_every_code(DType::kF16, math::f16_to_float);
  expect_decodes_every_code(DType::kBF16, math::bf16_to_float);
  expect_decodes_every_code(DType::kF8E4M3, math::e4m3_to_float);
}

TEST(Formats, RoundToNearestEven) {
  expect_rounds_to_nearest_even(math::f16_to_float, math::float_to_f16, 0x7BFF);
  expect_rounds_to_nearest_even(math::bf16_to_float, math::float_to_bf16, 0x7F7F);
  expect_rounds_to_nearest_even(math::e4m3_to_float, math::float_to_e4m3, 0x7E);
}

TEST(Formats, OverflowAndNan) {
  EXPECT_EQ(math::float_to_f16(65519), 0x7BFF);
  EXPECT_EQ(math::float_to_f16(65520), 0x7C00);
  EXPECT_EQ(math::float_to_f16(-1e30F), 0xFC00);
  EXPECT_EQ(math::float_to_bf16(std::numeric_limits<float>::max()), 0x7F80);
  EXPECT_EQ(math::float_to_e4m3(480), 0x7E);
  EXPECT_EQ(math::float_to_e4m3(-INFINITY), 0xFE);
  // Rounding as for numbers would turn these into infinity and zero.
  for (const float nan : {math::from_bits(0x7F800001), math::from_bits(0xFFFFFFFF)}) {
    EXPECT_TRUE(std::isnan(math::f16_to_float(math::float_to_f16(nan))));
    EXPECT_TRUE(std::isnan(math::bf16_to_float(math::float_to_bf16(nan))));
    EXPECT_TRUE(std::isnan(math::e4m3_to_float(math::float_to_e4m3(nan))));
  }
}

// The stride visits every exponent, ties among the values.
TEST(Formats, ReferenceRoundsAlike) {
  for (std::uint64_t bits = 0; bits < std::uint64_t{1} << 32; bits += 0x4000) {
    const float value = math::from_bits(static_cast<std::uint32_t>(bits));
    if (std::isnan(value)) continue;
    ASSERT_EQ(reference::round_to_bf16(value), math::bf16_to_float(math::float_to_bf16(value)));
    ASSERT_EQ(reference::round_to_e4m3(value), math::e4m3_to_float(math::float_to_e4m3(value)));
  }
}

}  // namespace
}  // namespace moefuse::test
