// Number formats, straight from their definitions.
#pragma once

#include <cstdint>
#include <limits>
#include <span>

#include "moefuse/tensor.h"

namespace moefuse::reference {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// One row of a tensor of rank 2, or all of one of rank 1. 4-bit codes give two values a byte.
void read_row(const Tensor& tensor, std::int64_t row, std::span<double> values);

// The same for GGUF's formats.
void read_gguf_row(const Tensor& tensor, std::int64_t row, std::span<double> values);

double f16_value(std::uint16_t code);
double e2m1_value(unsigned code);

// To nearest, ties to even.
double round_to_bf16(double value);
// Also saturates at 448.
double round_to_e4m3(double value);

// Replaces each value by what is left of it after a trip through scaled e4m3.
void quantise_group(std::span<double> group);
// The same through scaled integers from -127 to 127.
void quantise_to_int8(std::span<double> group);

}  // namespace moefuse::reference
