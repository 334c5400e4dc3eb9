// GPTQ's layout. Codes [K/n, O] pack n inputs to a word, and zero points [K/G, O/n] n outputs.
#include <algorithm>

#include "checkpoint/loader/dialects.h"
#include "core/argument.h"

namespace moefuse::checkpoint {
namespace {

// The first version takes 1 from every field by one subtraction from the word, so a zero point of 0
// borrows from its neighbour. One addition undoes that.
template <int kBits, bool kLessOne>
void repack_gptq_zero_points(const Plane& plane, const std::uint8_t* from, std::uint8_t* to) {
  constexpr int kFields = kWordBits / kBits;
  constexpr std::uint32_t kMask = (1U << kBits) - 1;
  constexpr std::uint32_t kOnes = kLessOne ? ~0U / kMask : 0;
  const std::int64_t words = blocks_of(plane.rows, kFields);
  for (std::int64_t row = 0; row < plane.rows; ++row) {
    for (std::int64_t group = 0; group < plane.columns; ++group) {
      const std::uint32_t word = word_at(from, group * words + row / kFields) + kOnes;
      *to++ = (word >> (kBits * (row % kFields))) & kMask;
    }
  }
}

}  // namespace

void take_gptq_codes(const Module& module, const StoredTensor& qweight, bool are_bytes,
                     Matrix& matrix) {
  matrix.format = find_format(are_bytes ? DType::kU8 : DType::kI4x2);
  const std::int64_t rows = matrix.shape.rows;
  const std::int64_t words = blocks_of(matrix.shape.columns, kWordBits / matrix.format->bits());
  matrix.codes = {module.part(qweight, {words, rows}), matrix.format->code, rows, 4 * words,
                  transpose};
}

Plane gptq_zero_points(const Module& module, const Matrix& matrix, Packing packing) {
  const StoredTensor& qzeros = module.take("qzeros");
  const int bits = matrix.format->bits();
  const std::int64_t rows = matrix.shape.rows;
  const std::int64_t groups = blocks_of(matrix.shape.columns, matrix.block.columns);
  const bool less_one = packing == Packing::kGptq;
  const Repack nibbles =
      less_one ? repack_gptq_zero_points<4, true> : repack_gptq_zero_points<4, false>;
  const Repack bytes =
      less_one ? repack_gptq_zero_points<8, true> : repack_gptq_zero_points<8, false>;
  return {module.part(qzeros, {groups, blocks_of(rows, kWordBits / bits)}, "its scales"),
          DType::kU8, rows, groups, bits == 4 ? nibbles : bytes};
}

void require_groups_in_order(const Module& module, const Matrix& matrix) {
  const StoredTensor* const groups = module.find({"g_idx", "weight_g_idx"});
  if (groups == nullptr) return;
  groups->dtype(std::array{DType::kI32});
  const std::shared_ptr<void> words = module.part(*groups, {matrix.shape.columns}).map();
  for (std::int64_t column = 0; column < matrix.shape.columns; ++column) {
    const std::int64_t group = word_at(static_cast<const std::uint8_t*>(words.get()), column);
    if (group == (matrix.block.columns == 0 ? 0 : column / matrix.block.columns)) continue;
    fail_in<ArgumentError>(groups->file->path(),
                           "{}: expected groups in order, as desc_act is not implemented, got "
                           "column {} in group {}",
                           groups->name, column, group);
  }
}

void take_bias_of_zeros(const Module& module, const MatrixShape& shape) {
  const StoredTensor* const bias = module.find({"bias"});
  if (bias == nullptr) return;
  bias->dtype(kFloatTypes);
  const StoredTensor part = module.part(*bias, {shape.rows});
  if (part.file->read(part.offset, part.bytes).find_first_not_of('\0') == std::string::npos) return;
  fail_in<ArgumentError>(bias->file->path(),
                         "{}: expected zeros, as this family's matrix has no bias, got others",
                         bias->name);
}

}  // namespace moefuse::checkpoint
