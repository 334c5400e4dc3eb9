// AWQ's GEMM layout. Codes [K, O/8] and zero points [K/G, O/8] pack eight outputs to a word.
#include <algorithm>
#include <array>

#include "checkpoint/loader/dialects.h"

namespace moefuse::checkpoint {
namespace {

constexpr int kNibbles = 8;
// Which nibble of its word each of eight outputs has.
constexpr std::array<int, kNibbles> kNibbleOfOutput = {0, 4, 1, 5, 2, 6, 3, 7};

// Nibble j of word i changes places with nibble i of word j.
void transpose_nibbles(std::array<std::uint32_t, kNibbles>& words) {
  for (const auto& [step, mask] : {std::pair(4, 0x0000FFFFU), {2, 0x00FF00FFU}, {1, 0x0F0F0F0FU}}) {
    for (int i = 0; i < kNibbles; ++i) {
      if ((i & step) != 0) continue;
      const std::uint32_t difference = ((words[i] >> (4 * step)) ^ words[i + step]) & mask;
      words[i] ^= difference << (4 * step);
      words[i + step] ^= difference;
    }
  }
}

void repack_awq_codes(const Plane& plane, const std::uint8_t* from, std::uint8_t* to) {
  // The words of a cache line.
  constexpr std::int64_t kBand = 16;
  const std::int64_t across = plane.rows / kNibbles;
  const std::int64_t along = plane.columns / 4;
  for (std::int64_t first = 0; first < along; first += kBand) {
    for (std::int64_t outputs = 0; outputs < across; ++outputs) {
      for (std::int64_t inputs = first; inputs < std::min(first + kBand, along); ++inputs) {
        std::array<std::uint32_t, kNibbles> words{};
        for (int i = 0; i < kNibbles; ++i) {
          words[i] = word_at(from, (inputs * kNibbles + i) * across + outputs);
        }
        transpose_nibbles(words);
        for (int i = 0; i < kNibbles; ++i) {
          std::memcpy(to + 4 * ((outputs * kNibbles + i) * along + inputs),
                      &words[kNibbleOfOutput[i]], 4);
        }
      }
    }
  }
}

void repack_awq_zero_points(const Plane& plane, const std::uint8_t* from, std::uint8_t* to) {
  for (std::int64_t row = 0; row < plane.rows; ++row) {
    for (std::int64_t group = 0; group < plane.columns; ++group) {
      const std::uint32_t word = word_at(from, (group * plane.rows + row) / kNibbles);
      *to++ = (word >> (4 * kNibbleOfOutput[row % kNibbles])) & 0xF;
    }
  }
}

}  // namespace

void take_awq_codes(const Module& module, const StoredTensor& qweight, Matrix& matrix) {
  const std::int64_t rows = matrix.shape.rows;
  const std::int64_t columns = matrix.shape.columns;
  if (rows % kNibbles != 0 || columns % kNibbles != 0) {
    fail_in<ArgumentError>(qweight.file->path(), "{}: expected sides that 8 divides, got {} x {}",
                           qweight.name, rows, columns);
  }
  matrix.format = find_format(DType::kI4x2);
  matrix.codes = {module.part(qweight, {columns, rows / kNibbles}), DType::kI4x2, rows, columns / 2,
                  repack_awq_codes};
}

Plane awq_zero_points(const Module& module, const Matrix& matrix) {
  const StoredTensor& qzeros = module.take("qzeros");
  const std::int64_t rows = matrix.shape.rows;
  const std::int64_t groups = blocks_of(matrix.shape.columns, matrix.block.columns);
  return {module.part(qzeros, {groups, rows / kNibbles}, "its scales"), DType::kU8, rows, groups,
          repack_awq_zero_points};
}

}  // namespace moefuse::checkpoint
