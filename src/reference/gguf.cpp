// GGUF's block formats, one weight at a time.
#include <bit>
#include <cmath>

#include "core/code_books.h"
#include "reference/numbers.h"

namespace moefuse::reference {
namespace {

using Bytes = const std::uint8_t*;

// `count` bits from bit `first` on, where each byte starts with its lowest.
int bits_at(Bytes bytes, int first, int count) {
  int value = 0;
  for (int i = first + count - 1; i >= first; --i) value = 2 * value + (bytes[i / 8] >> i % 8) % 2;
  return value;
}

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

double q2_k(Bytes block, int i) {
  return f16_at(block + 80) * (block[i / 16] % 16) * field(block + 16, 2, 32, i) -
         f16_at(block + 82) * (block[i / 16] >> 4);
}

double q3_k(Bytes block, int i) {
  const int scale = field(block + 96, 4, 8, i / 16) + 16 * field(block + 104, 2, 4, i / 16) - 32;
  return f16_at(block + 108) * scale *
         (field(block + 32, 2, 32, i) + 4 * field(block, 1, 32, i) - 4);
}

double iq4_xs(Bytes block, int i) {
  const int scale = bits_at(block + 4, i / 32 * 4, 4) + 16 * bits_at(block + 2, i / 32 * 2, 2) - 32;
  return f16_at(block) * scale * kIq4Values[field(block + 8, 4, 16, i)];
}

// Weight `i` of an i-quant, but for the format's divisor. `signs` are those of its eight weights.
double from_book(const auto& book, Bytes block, int i, int entry, int scale, int signs) {
  const int level = book.levels[(book.entries.at(entry) >> i % book.kWeights * 4) % 16];
  return f16_at(block) * (2 * scale + 1) * ((signs >> i % 8) % 2 == 0 ? level : -level);
}

// Seven are stored, and an even number of the eight are set.
int eight_signs(unsigned seven) { return static_cast<int>(seven) + std::popcount(seven) % 2 * 128; }

// Of IQ2_XXS and IQ3_XXS. `word` has the signs and the scale of the weight's run.
double from_book(const auto& book, Bytes block, int i, int entry, Bytes word) {
  return from_book(book, block, i, entry, bits_at(word, 28, 4),
                   eight_signs(bits_at(word, i % 32 / 8 * 7, 7)));
}

double iq2_xxs(Bytes block, int i) {
  Bytes run = block + 2 + i / 32 * 8;
  return from_book(kIq2XxsBook, block, i, run[i % 32 / 8], run + 4) / 8;
}

double iq2_xs(Bytes block, int i) {
  Bytes both = block + 2 + i / 8 * 2;
  return from_book(kIq2XsBook, block, i, bits_at(both, 0, 9), bits_at(block + 66, i / 16 * 4, 4),
                   eight_signs(bits_at(both, 9, 7))) /
         8;
}

double iq2_s(Bytes block, int i) {
  const int entry = block[2 + i / 8] + 256 * bits_at(block + 66, i / 8 * 2, 2);
  return from_book(kIq2SBook, block, i, entry, bits_at(block + 74, i / 16 * 4, 4),
                   block[34 + i / 8]) /
         8;
}

double iq3_xxs(Bytes block, int i) {
  return from_book(kIq3XxsBook, block, i, block[2 + i / 4], block + 66 + i / 32 * 4) / 4;
}

double iq3_s(Bytes block, int i) {
  const int entry = block[2 + i / 4] + 256 * bits_at(block + 66, i / 4, 1);
  return from_book(kIq3SBook, block, i, entry, bits_at(block + 106, i / 32 * 4, 4),
                   block[74 + i / 8]);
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
    case DType::kGgufQ4_1:
      return f16_at(block) * field(block + 4, 4, 16, i) + f16_at(block + 2);
    case DType::kGgufQ5_0:
      return f16_at(block) * (field(block + 6, 4, 16, i) + 16 * bits_at(block + 2, i, 1) - 16);
    case DType::kGgufQ5_1:
      return f16_at(block) * (field(block + 8, 4, 16, i) + 16 * bits_at(block + 4, i, 1)) +
             f16_at(block + 2);
    case DType::kGgufIQ4_NL:
      return f16_at(block) * kIq4Values[field(block + 2, 4, 16, i)];
    case DType::kGgufQ2_K:
      return q2_k(block, i);
    case DType::kGgufQ3_K:
      return q3_k(block, i);
    case DType::kGgufIQ4_XS:
      return iq4_xs(block, i);
    case DType::kGgufIQ3_S:
      return iq3_s(block, i);
    case DType::kGgufIQ3_XXS:
      return iq3_xxs(block, i);
    case DType::kGgufIQ2_S:
      return iq2_s(block, i);
    case DType::kGgufIQ2_XS:
      return iq2_xs(block, i);
    case DType::kGgufIQ2_XXS:
      return iq2_xxs(block, i);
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
