// What compressed-tensors stores beside packed codes, which are in the library's own order.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "checkpoint/loader/dialects.h"

namespace moefuse::checkpoint {
namespace {

constexpr int kRowsInWord = 8;

// Of [O/8, K/G]: a word runs down the rows.
void repack_down_rows(const Plane& plane, const std::uint8_t* from, std::uint8_t* to) {
  for (std::int64_t row = 0; row < plane.rows; ++row) {
    for (std::int64_t group = 0; group < plane.columns; ++group) {
      const std::uint32_t word = word_at(from, row / kRowsInWord * plane.columns + group);
      *to++ = (word >> (4 * (row % kRowsInWord))) & 0xF;
    }
  }
}

}  // namespace

Plane compressed_zero_points(const Module& module, const Matrix& matrix) {
  const StoredTensor& words = module.take("weight_zero_point");
  const std::int64_t rows = matrix.scales.value().rows;
  const std::int64_t groups = matrix.scales.value().columns;
  return {module.part(words, {blocks_of(rows, kRowsInWord), groups}, "its scales"), DType::kU8,
          rows, groups, repack_down_rows};
}

void check_recorded_shape(const Module& module, const MatrixShape& shape) {
  const StoredTensor* const record = module.find({"weight_shape"});
  if (record == nullptr) return;
  if (!record->is_integer()) {
    fail_in<ArgumentError>(record->file->path(), "{}: expected an integer dtype, got {}",
                           record->name, record->format);
  }
  // A stack's are its matrices' shapes, joined as if they were weights.
  if (module.is_stacked()) {
    module.part(*record, {shape.is_joined ? 4 : 2});
    return;
  }
  if (record->shape != Shape{1}) require_shape(*record, {2}, "the rank of a matrix");
  const std::string bytes = record->file->read(record->offset, record->bytes);
  Shape sizes(record->shape.front());
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    std::memcpy(&sizes[i], &bytes[i * record->element_bytes()], record->element_bytes());
  }
  // Where Transformers cuts a joined matrix into gate and up to save it, it cuts this in two too.
  for (const Shape& right : {Shape{shape.rows, shape.columns}, {2 * shape.rows}, {shape.columns}}) {
    if (sizes == right) return;
  }
  fail_in(record->file->path(), "{}: expected the values {}, {} from config.json, got {}",
          record->name, shape.rows, shape.columns, fmt::join(sizes, ", "));
}

}  // namespace moefuse::checkpoint
