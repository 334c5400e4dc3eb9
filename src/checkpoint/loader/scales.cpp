// A matrix's scales. Their shape tells the block, among those that the config allows.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>

#include "checkpoint/loader/dialects.h"
#include "checkpoint/loader/stack.h"
#include "core/argument.h"

namespace moefuse::checkpoint {
namespace {

Synonyms scale_words() { return {"weight_scale_inv", "weight_scale", "scale", "scales"}; }
Synonyms global_scale_words() { return {"weight_scale_2", "weight_global_scale"}; }

// Those that are published in the format, the usual one first.
std::vector<ScaleBlock> usual_blocks(const Format& format) {
  constexpr std::int64_t kLarge = kScaleBlock;
  constexpr std::int64_t kSmall = kSmallScaleBlock;
  if (format.has_global_scale) return {{1, kFp8ScaleColumns}};
  if (format.is_integer()) return {{1, kLarge}, {1, kLarge / 2}, {1, kSmall}, {1, 0}};
  if (format.bits() == 4) return {{1, kSmall}};
  return {{0, 0}, {kLarge, kLarge}, {1, 0}, {1, kSmall}, {kSmall, kSmall}};
}

// The config's schemes of this format, each with a block. Codes that say what they are need none.
std::vector<Scheme> candidates(const Quantisation& quantisation, const Format& format,
                               bool has_input_scales) {
  std::vector<Scheme> schemes = quantisation.schemes;
  std::erase_if(schemes, [&](const Scheme& scheme) { return scheme.format != format.name; });
  if (schemes.empty()) {
    const Recipe fixed{.type = fmt::format("FP{}", format.bits()), .is_static = true};
    schemes = {{.format = format.name, .recipe = has_input_scales ? fixed : Recipe{}}};
  }
  std::vector<Scheme> all;
  for (Scheme& scheme : schemes) {
    for (const ScaleBlock& block :
         scheme.block ? std::vector{*scheme.block} : usual_blocks(format)) {
      all.emplace_back(scheme).block = block;
    }
  }
  return all;
}

DType scale_dtype(StoredTensor& scales, const Format& format, const ScaleBlock& block) {
  if (format.has_global_scale) return scales.dtype(std::array{DType::kF8E4M3});
  if (format.is_integer() || block.columns == 0) return scales.dtype(kFloatTypes);
  if (scales.format == "U8") scales.format = kE8M0;
  return scales.dtype(kStoredScaleTypes);
}

std::optional<Plane> fit(const Module& module, const StoredTensor& scales, const Matrix& matrix,
                         const ScaleBlock& block) {
  const MatrixShape& shape = matrix.shape;
  const std::int64_t columns = blocks_of(shape.columns, block.columns);
  std::vector heights = {blocks_of(shape.rows, block.rows)};
  // One for the gate and one for up.
  if (shape.is_joined && block.rows == 0) heights.push_back(2);
  for (const std::int64_t rows : heights) {
    std::optional<StoredTensor> part =
        shape.transposed ? module.grid(scales, columns, rows) : module.grid(scales, rows, columns);
    if (!part) continue;
    const DType dtype = scale_dtype(*part, *matrix.format, block);
    return Plane{*part, dtype, rows, columns, shape.transposed ? transpose : nullptr};
  }
  return std::nullopt;
}

[[noreturn]] void refuse_shape(const Module& module, const StoredTensor& scales,
                               const MatrixShape& shape, const ScaleBlock& block) {
  Shape expected = {blocks_of(shape.rows, block.rows), blocks_of(shape.columns, block.columns)};
  if (shape.transposed) std::swap(expected[0], expected[1]);
  fail_in(scales.file->path(), "{}: expected shape [{}] from blocks of {} x {}, got [{}]",
          scales.name, fmt::join(module.stored_shape(expected), ", "),
          block.rows == 0 ? shape.rows : block.rows,
          block.columns == 0 ? shape.columns : block.columns, fmt::join(scales.shape, ", "));
}

// A value for the whole matrix, or one each for gate and up.
Plane take_single(const Module& module, const StoredTensor& tensor, const MatrixShape& shape,
                  DType dtype) {
  for (const std::int64_t count : {1, shape.is_joined ? 2 : 1}) {
    if (const auto part = module.grid(tensor, count, 1)) return {*part, dtype, count, 1};
  }
  fail_in(tensor.file->path(), "{}: expected one value for each matrix, got shape [{}]",
          tensor.name, fmt::join(tensor.shape, ", "));
}

void invert(const Plane& plane, const std::uint8_t* from, std::uint8_t* to) {
  for (std::int64_t i = 0; i < plane.rows; ++i) {
    const float factor = 1 / std::bit_cast<float>(word_at(from, i));
    std::memcpy(to + i * sizeof factor, &factor, sizeof factor);
  }
}

Plane take_global_scale(const Module& module, const Quantisation& quantisation,
                        const MatrixShape& shape) {
  const StoredTensor& tensor = module.take(global_scale_words(), quantisation.global_scale_word);
  Plane plane = take_single(module, tensor, shape, tensor.dtype(std::array{DType::kF32}));
  // ModelOpt's multiplies, and compressed-tensors' divides.
  if (tensor.name.ends_with("global_scale")) plane.repack = invert;
  return plane;
}

// They do not enter the weights, and activations are never quantised by them. True if it has any.
bool take_input_scales(const Module& module, const MatrixShape& shape) {
  const StoredTensor* const scale =
      module.find({"input_scale", "input_global_scale", "activation_scale"});
  if (scale == nullptr) return false;
  take_single(module, *scale, shape, scale->dtype(kFloatTypes));
  if (const StoredTensor* const zero = module.find({"input_zero_point"})) {
    if (!zero->is_integer()) zero->dtype(std::array{DType::kI32, DType::kF8E4M3});
    take_single(module, *zero, shape, DType::kI32);
  }
  return true;
}

}  // namespace

bool has_scales(const Module& module) { return module.peek(scale_words()) != nullptr; }

bool has_fp8_scales(const Module& module) {
  const StoredTensor* const scales = module.peek(scale_words());
  return (scales != nullptr && scales->format == "F8_E4M3") ||
         module.peek(global_scale_words()) != nullptr;
}

Scheme take_scales(const Module& module, const Quantisation& quantisation, Matrix& matrix) {
  const StoredTensor& scales = module.take(scale_words(), quantisation.scale_word);
  const bool is_static = take_input_scales(module, matrix.shape);
  const bool has_zero_points = module.peek({"weight_zero_point"}) != nullptr;
  std::vector<Scheme> schemes = candidates(quantisation, *matrix.format, is_static);
  // Among schemes of one block, the other tensors tell which this is.
  std::ranges::stable_sort(schemes, {}, [&](const Scheme& scheme) {
    return std::pair(scheme.needs_zero_points != has_zero_points,
                     scheme.recipe.is_static != is_static);
  });
  for (Scheme& scheme : schemes) {
    matrix.block = scheme.block.value();
    matrix.scales = fit(module, scales, matrix, matrix.block);
    if (!matrix.scales) continue;
    if (matrix.format->has_global_scale) {
      matrix.global_scale = take_global_scale(module, quantisation, matrix.shape);
    }
    return scheme;
  }
  refuse_shape(module, scales, matrix.shape, schemes.front().block.value());
}

}  // namespace moefuse::checkpoint
