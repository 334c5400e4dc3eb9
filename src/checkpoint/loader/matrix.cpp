#include "checkpoint/loader/matrix.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <numeric>
#include <utility>

#include "checkpoint/loader/stack.h"
#include "core/argument.h"

namespace moefuse::checkpoint {
namespace {

constexpr std::array kStoredScaleTypes = {DType::kF32, DType::kF16, DType::kBF16, DType::kF8E8M0};

std::int64_t blocks(std::int64_t size, std::int64_t side) {
  return side == 0 ? 1 : (size + side - 1) / side;
}

Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

StoredTensor take_scales(Store& store, const Quantisation& quantisation, const std::string& name,
                         Shape shape, const ScaleBlock& block) {
  const std::string renamed = name.substr(0, name.rfind('.')) + ".scale";
  StoredTensor scales =
      store.take(store.contains(renamed) ? renamed : name + std::string(quantisation.scale_suffix));
  const std::size_t last = shape.size() - 1;
  const std::string source =
      fmt::format("blocks of {} x {}", block.rows == 0 ? shape[last - 1] : block.rows,
                  block.columns == 0 ? shape[last] : block.columns);
  shape[last - 1] = blocks(shape[last - 1], block.rows);
  shape[last] = blocks(shape[last], block.columns);
  // Transformers drops the axes of size 1 when it splits stacked experts to save them.
  if (scales.shape.size() < shape.size() && without_ones(scales.shape) == without_ones(shape)) {
    scales.shape = shape;
  }
  require_shape(scales, shape, source);
  if (scales.format == "U8") scales.format = kE8M0;
  scales.dtype(kStoredScaleTypes);
  return scales;
}

// Of a matrix of `shape` whose codes lie in elements of the file's dtype.
Shape stored_shape(const StoredTensor& values, const Format& format, Shape shape, bool transposed) {
  const std::int64_t codes =
      values.element_bytes() / size_of(format.code) * values_per_element(format.code);
  if (values.name.ends_with("_blocks")) {
    shape.back() /= kSmallScaleBlock;
    shape.push_back(kSmallScaleBlock);
  }
  shape.back() /= codes;
  if (transposed && !format.is_quantised()) std::swap(shape.back(), shape[shape.size() - 2]);
  return shape;
}

// The values' dtype and shape tell the format. Where they leave a choice, config.json has told
// whether the codes are integers.
Matrix take_values(Store& store, const Quantisation& quantisation, const std::string& name,
                   const Shape& shape, bool transposed) {
  // It repeats the shape that config.json gave.
  if (store.contains(name + "_shape")) store.take(name + "_shape");
  std::string stored = name;
  for (const char* suffix : {"_packed", "_blocks"}) {
    if (store.contains(name + suffix)) stored = name + suffix;
  }
  const StoredTensor& values = store.take(stored);
  const Format* chosen = nullptr;
  for (const Format& format : kFormats) {
    if (!format.is_held_in(values.format) || format.has_global_scale ||
        !quantisation.allows(format))
      continue;
    if (!chosen || values.shape == stored_shape(values, format, shape, transposed))
      chosen = &format;
  }
  if (chosen == nullptr || (transposed && stored == name && chosen->is_quantised())) {
    fail_in<ArgumentError>(values.file->path(),
                           "{}: expected a dtype that fits config.json, got {}", stored,
                           values.format);
  }
  require_shape(values, stored_shape(values, *chosen, shape, transposed));
  return {
      .values = values,
      .dtype = chosen->code,
      .block = chosen->code == DType::kF8E4M3 ? quantisation.fp8_block : quantisation.packed_block,
      .transposed = transposed && !chosen->is_quantised()};
}

Tensor load_scales(const std::vector<Matrix>& parts, std::int64_t count,
                   std::optional<Device> device) {
  Stack stack;
  std::int64_t rows = 0;
  for (const Matrix& part : parts) {
    const Shape& shape = stack.parts.emplace_back(part.scales.value()).shape;
    rows += std::accumulate(shape.begin(), shape.end() - 1, std::int64_t{1}, std::multiplies());
  }
  stack.shape = {count, rows / count, stack.parts.front().shape.back()};
  // The GPU wants the scales of large blocks in F32. Those of small blocks are too many to widen.
  if (parts.front().block.rows != kScaleBlock) {
    stack.dtype = stack.parts.front().dtype(kStoredScaleTypes);
    for (const StoredTensor& part : stack.parts) part.dtype(std::array{stack.dtype});
  }
  return stack.load(device);
}

}  // namespace

void require_shape(const StoredTensor& tensor, const Shape& shape, std::string_view source) {
  if (tensor.shape == shape) return;
  fail_in(tensor.file->path(), "{}: expected shape [{}] from {}, got [{}]", tensor.name,
          fmt::join(shape, ", "), source, fmt::join(tensor.shape, ", "));
}

Matrix Matrix::slice(std::int64_t begin, std::int64_t end) const {
  Matrix part = *this;
  part.values = values.slice(begin, end);
  if (scales) part.scales = scales->slice(begin, end);
  return part;
}

Matrix take_matrix(Store& store, const Quantisation& quantisation, const std::string& name,
                   Shape shape, bool transposed) {
  Matrix matrix = take_values(store, quantisation, name, shape, transposed);
  if (find_format(matrix.dtype)->is_quantised()) {
    matrix.scales = take_scales(store, quantisation, name, std::move(shape), matrix.block);
  }
  return matrix;
}

bool can_be_mapped(const std::vector<Matrix>& parts) {
  return parts.size() == 1 && parts.front().values.offset % size_of(parts.front().dtype) == 0;
}

Projection load_projection(const std::vector<Matrix>& parts, const Dims& shape,
                           std::optional<Device> device, bool mapped) {
  const Matrix& first = parts.front();
  const std::int64_t columns = shape[2] / values_per_element(first.dtype);
  Stack stack{.dtype = first.dtype,
              .shape = first.transposed ? Dims{shape[0], columns, shape[1]}
                                        : Dims{shape[0], shape[1], columns}};
  for (const Matrix& part : parts) {
    if (part.dtype != first.dtype) {
      fail_in<ArgumentError>(part.values.file->path(), "{}: expected dtype {}, like {}, got {}",
                             part.values.name, first.values.format, first.values.name,
                             part.values.format);
    }
    stack.parts.push_back(part.values);
  }
  const Tensor weights = mapped ? stack.map() : stack.load(device);
  if (!first.scales) return {"", first.transposed ? weights.transposed() : weights};
  return {"", weights, load_scales(parts, shape[0], device)};
}

}  // namespace moefuse::checkpoint
