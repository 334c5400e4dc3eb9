#include "checkpoint/loader/matrix.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

#include "checkpoint/loader/dialects.h"
#include "core/argument.h"

namespace moefuse::checkpoint {
namespace {

bool is_announced(const Quantisation& quantisation, std::string_view format) {
  return std::ranges::count(quantisation.schemes, format, &Scheme::format) > 0;
}

// The dtypes in which files hold the format. Plain integers mean nothing unless the config, or the
// scales of NVFP4, say what they are. Words hold integer codes, and bytes the rest.
std::vector<std::string_view> stored_dtypes(const Format& format, const Quantisation& quantisation,
                                            bool is_packed, bool is_nvfp4) {
  if (format.scales == Scales::kInBlocks) return {};
  if (!format.is_integer() && format.bits() >= 8) {
    return is_packed ? std::vector<std::string_view>() : std::vector{format.held_in[0]};
  }
  if (format.bits() == 4 && !format.is_integer()) {
    if (format.has_global_scale != is_nvfp4) return {};
    if (is_nvfp4 || is_announced(quantisation, format.name)) return {"U8", "I8"};
  }
  if (!is_announced(quantisation, format.name) || format.is_held_in("I32") != is_packed) return {};
  return {format.held_in[0]};
}

// Of one expert's codes, in elements of the file's dtype.
Shape shape_of_codes(const StoredTensor& codes, const Format& format, const MatrixShape& shape) {
  if (codes.name.ends_with("blocks")) {
    return {shape.rows, blocks_of(shape.columns, kSmallScaleBlock),
            kSmallScaleBlock * format.bits() / 8 / codes.element_bytes()};
  }
  const std::int64_t elements = blocks_of(shape.columns, 8 * codes.element_bytes() / format.bits());
  return shape.transposed ? Shape{elements, shape.rows} : Shape{shape.rows, elements};
}

// Those that are in the library's order, or its transpose.
void take_codes(const Module& module, const Quantisation& quantisation, const StoredTensor& codes,
                Matrix& matrix) {
  const bool is_packed = codes.name.ends_with("packed") || codes.name.ends_with("blocks");
  if (is_packed) matrix.shape.transposed = false;
  const bool is_nvfp4 = has_fp8_scales(module) || (is_announced(quantisation, "nvfp4") &&
                                                   !is_announced(quantisation, "mxfp4"));
  std::vector<std::string_view> expected;
  for (const Format& format : kFormats) {
    for (const auto dtype : stored_dtypes(format, quantisation, is_packed, is_nvfp4)) {
      if (std::ranges::count(expected, dtype) == 0) expected.push_back(dtype);
      if (dtype != codes.format) continue;
      const bool fits =
          codes.shape == module.stored_shape(shape_of_codes(codes, format, matrix.shape));
      if (matrix.format == nullptr || fits) matrix.format = &format;
    }
  }
  if (matrix.format == nullptr) {
    fail_in<ArgumentError>(codes.file->path(), "{}: expected {}{}, got {}", codes.name,
                           expected.empty() ? "a quantization_config that describes it" : "dtype ",
                           fmt::join(expected, " or "), codes.format);
  }
  const StoredTensor part = module.part(codes, shape_of_codes(codes, *matrix.format, matrix.shape));
  const DType dtype = matrix.format->code;
  matrix.codes = {part, dtype, matrix.shape.rows, part.bytes / size_of(dtype) / matrix.shape.rows,
                  matrix.shape.transposed ? transpose : nullptr};
}

void take_qweight(const Module& module, const Quantisation& quantisation, const StoredTensor& codes,
                  Matrix& matrix) {
  if (quantisation.packing == Packing::kNone) {
    fail_in<ArgumentError>(codes.file->path(),
                           "{}: expected config.json to have a quant_method of awq, gptq or "
                           "auto-round, got none of them",
                           codes.name);
  }
  codes.dtype(std::array{DType::kI32});
  // Their scales are [groups, rows].
  matrix.shape.transposed = true;
  if (quantisation.packing == Packing::kAwq) {
    take_awq_codes(module, codes, matrix);
  } else {
    const Shape of_bytes = {blocks_of(matrix.shape.columns, 4), matrix.shape.rows};
    const bool are_bytes =
        is_announced(quantisation, "int8") &&
        (codes.shape == module.stored_shape(of_bytes) || !is_announced(quantisation, "int4"));
    take_gptq_codes(module, codes, are_bytes, matrix);
  }
  if (!matrix.shape.has_bias) take_bias_of_zeros(module, matrix.shape);
}

// Symmetric files may hold zero points too. Their values decide, whatever the config says.
void keep_zero_points(const Plane& plane, Matrix& matrix) {
  plane.stored.dtype(std::array{DType::kI32});
  std::vector<std::uint8_t> values(plane.rows * plane.columns);
  plane.repack(plane, static_cast<const std::uint8_t*>(plane.stored.map().get()), values.data());
  const int middle = 1 << (matrix.format->bits() - 1);
  if (std::ranges::count(values, middle) == std::ssize(values)) return;
  if (!matrix.format->may_have_zero_points) {
    fail_in<ArgumentError>(plane.stored.file->path(),
                           "{}: expected every zero point of 8-bit weights to be {}, got others",
                           plane.stored.name, middle);
  }
  matrix.zero_points = plane;
}

}  // namespace

Matrix take_matrix(const Module& module, const Quantisation& quantisation, MatrixShape shape) {
  const StoredTensor* codes = module.find_codes();
  if (codes == nullptr) {
    codes = &module.take(has_scales(module) ? quantisation.codes_word : "weight");
  }
  const bool is_qweight = codes->name.ends_with("qweight");
  Matrix matrix{shape};
  (is_qweight ? take_qweight : take_codes)(module, quantisation, *codes, matrix);
  if (shape.has_bias) {
    const StoredTensor& bias = module.take("bias");
    matrix.bias = {module.part(bias, {shape.rows}), bias.dtype(kFloatTypes), shape.rows, 1};
  }
  if (!matrix.format->is_quantised()) return matrix;

  const Scheme scheme = take_scales(module, quantisation, matrix);
  matrix.recipe = scheme.recipe;
  check_recorded_shape(module, shape);
  require_groups_in_order(module, matrix);
  const StoredTensor* const zero_points = module.find({"weight_zero_point"});
  if (zero_points != nullptr && (is_qweight || !matrix.format->may_have_zero_points)) {
    fail_in<ArgumentError>(zero_points->file->path(), "{}: expected none beside {}",
                           zero_points->name, codes->name);
  }
  if (is_qweight) {
    keep_zero_points(quantisation.packing == Packing::kAwq
                         ? awq_zero_points(module, matrix)
                         : gptq_zero_points(module, matrix, quantisation.packing),
                     matrix);
  } else if (zero_points != nullptr || scheme.needs_zero_points) {
    keep_zero_points(compressed_zero_points(module, matrix), matrix);
  }
  return matrix;
}

}  // namespace moefuse::checkpoint
