// GGUF's block formats, one weight at a time.
#include <cmath>

#include "reference/numbers.h"

namespace moefuse::reference {
namespace {

using Bytes = const std::uint8_t*;

double f16_at(Bytes bytes) { return f16_value(bytes[0] + 256 * bytes[1]); }

int signed_at(Bytes bytes) { return *bytes < 128 ? *bytes : *bytes - 256; }

// Field `i` of `bits` bits. Each `span` bytes hold `span` fields in their lowest bits, the next
// `span` in the bits above those, and so on.
int field(Bytes bytes, int bits, int span, int i) {
  const int fields_in_span = span * 8 / bits;
  const int byte = bytes[i / fields_in_span * span + i % span];
  return (byte >> (i % fields_in_span / span * bits)) % (1 << bits);
}

// Of Q4_K and Q5_K: a run's scale, or with `which` at 1 its minimum.
int six_bits(Bytes packed, int run, int which) {
  const int early = packed[4 * which + run % 4];
  return run < 4 ? early % 64 : early / 64 * 16 + field(packed + 8, 4, 4, 4 * which + run % 4);
}

double k_quant(Bytes block, int i, int code) {
  return f16_at(block) * six_bits(block + 4, i / 32, 0) * code -
         f16_at(block + 2) * six_bits(block + 4, i / 32, 1);
}

double weight(DType format, Bytes block, int i) {
  switch (format) {
    case DType::kGgufQ8_0:
      return f16_at(block) * signed_at(block + 2 + i);
    case DType::kGgufQ4_0:
      return f16_at(block) * (field(block + 2, 4, 16, i) - 8);
    case DType::kGgufQ4_K:
      return k_quant(block, i, field(block + 16, 4, 32, i));
    case DType::kGgufQ5_K:
      return k_quant(block, i, field(block + 48, 4, 32, i) + 16 * field(block + 16, 1, 32, i));
    case DType::kGgufQ6_K:
      return f16_at(block + 208) * signed_at(block + 192 + i / 16) *
             (field(block, 4, 64, i) + 16 * field(block + 128, 2, 32, i) - 32);
    case DType::kGgufMxfp4:
      return std::ldexp(e2m1_value(field(block + 1, 4, 16, i)), block[0] - 127);
    default:
      return kNan;
  }
}

}  // namespace

void read_gguf_row(const Tensor& tensor, std::int64_t row, std::span<double> values) {
  const int size = values_per_element(tensor.dtype);
  const std::int64_t bytes = size_of(tensor.dtype);
  Bytes block = static_cast<Bytes>(tensor.data) + row * tensor.strides[0] * bytes;
  for (std::size_t first = 0; first < values.size(); first += size, block += bytes) {
    for (int i = 0; i < size; ++i) values[first + i] = weight(tensor.dtype, block, i);
  }
}

}  // namespace moefuse::reference
