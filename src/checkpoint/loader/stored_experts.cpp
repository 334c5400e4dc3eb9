#include "checkpoint/loader/stored_experts.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "checkpoint/loader/stack.h"
#include "core/validate.h"
#include "reference/reference.h"

namespace moefuse::checkpoint {
namespace {

constexpr std::uint8_t kMiddleNibble = 8;

// One projection of the experts that are read, and the form that it takes.
struct Plan {
  std::span<const Matrix> matrices;
  std::int64_t count = 1;
  // Of each matrix, with its padding.
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  bool has_halves = false;
  bool has_zero_points = false;

  const Matrix& first() const { return matrices.front(); }
  bool is_padded() const { return rows != first().shape.rows || columns != first().shape.columns; }
  // The back ends take unquantised weights either way round.
  bool stays_transposed() const {
    return first().shape.transposed && !first().format->is_quantised() && !is_padded();
  }
  template <typename Pick>
  std::vector<Plane> planes(const Pick& pick) const {
    std::vector<Plane> all;
    for (const Matrix& matrix : matrices) all.push_back(std::invoke(pick, matrix));
    return all;
  }
};

void require_same_format(const Matrix& matrix, const Matrix& first) {
  const StoredTensor& own = matrix.codes.stored;
  const StoredTensor& other = first.codes.stored;
  if (matrix.format == first.format) return;
  const bool shows = own.format != other.format;
  fail_in<ArgumentError>(own.file->path(), "{}: expected {} {}, like {}, got {}", own.name,
                         shows ? "dtype" : "the format", shows ? other.format : first.format->name,
                         other.name, shows ? own.format : matrix.format->name);
}

void require_same_form(const std::optional<Plane>& plane, const std::optional<Plane>& first) {
  if (!plane || !first) return;
  const StoredTensor& own = plane->stored;
  if (plane->rows != first->rows || plane->columns != first->columns) {
    fail_in(own.file->path(), "{}: expected shape [{}], like {}, got [{}]", own.name,
            fmt::join(first->stored.shape, ", "), first->stored.name, fmt::join(own.shape, ", "));
  }
  if (plane->dtype == first->dtype) return;
  fail_in<ArgumentError>(own.file->path(), "{}: expected dtype {}, like {}, got {}", own.name,
                         first->stored.format, first->stored.name, own.format);
}

void transpose_and_widen(const Plane& plane, const std::uint8_t* from, std::uint8_t* to) {
  std::vector<std::uint8_t> narrow(plane.stored.bytes);
  Plane stored = plane;
  stored.dtype = plane.stored.dtype(kStoredScaleTypes);
  transpose(stored, from, narrow.data());
  widen(plane.stored, narrow.data(), to);
}

// The GPU wants the scales of large blocks in F32. Those of small blocks are too many to widen.
std::optional<Plane> loaded_scales(const Matrix& matrix) {
  std::optional<Plane> plane = matrix.scales;
  if (!plane || matrix.block.rows != kScaleBlock) return plane;
  plane->dtype = DType::kF32;
  plane->repack = plane->repack != nullptr ? transpose_and_widen
                                           : [](const Plane& own, const std::uint8_t* from,
                                                std::uint8_t* to) { widen(own.stored, from, to); };
  return plane;
}

void check_projection(const std::vector<Matrix>& matrices, const Matrix& first_of_bank) {
  const Matrix& first = matrices.front();
  for (const Matrix& matrix : matrices) {
    require_same_format(matrix, first_of_bank);
    require_same_form(loaded_scales(matrix), loaded_scales(first));
    require_same_form(matrix.global_scale, first.global_scale);
    require_same_form(matrix.bias, first.bias);
  }
  // Otherwise one block of scales would hold both gate rows and up rows.
  const std::int64_t width = first.shape.rows / 2;
  if (first.shape.is_joined && first.block.rows != 0 && width % first.block.rows != 0) {
    fail_in<ArgumentError>(first.codes.stored.file->path(),
                           "{}: expected stacked FP8 experts a multiple of {} wide, got {}",
                           first.codes.stored.name, first.block.rows, width);
  }
}

Plane zero_points_or_middle(const Matrix& matrix) {
  if (matrix.zero_points) return *matrix.zero_points;
  Plane plane = matrix.scales.value();
  plane.dtype = DType::kU8;
  plane.repack = [](const Plane& own, const std::uint8_t* /*from*/, std::uint8_t* to) {
    std::memset(to, kMiddleNibble, own.rows * own.columns);
  };
  return plane;
}

std::vector<Plane> planes_of_codes(const Plan& plan) {
  std::vector<Plane> planes = plan.planes(&Matrix::codes);
  if (!plan.stays_transposed()) return planes;
  for (Plane& plane : planes) plane = {plane.stored, plane.dtype, plane.columns, plane.rows};
  return planes;
}

// The byte whose weights are zero.
std::uint8_t zero_code(DType code) {
  return code == DType::kI4x2 ? 0x88 : code == DType::kU8 ? 0x80 : 0;
}

Tensor load_codes(const Plan& plan, std::optional<Device> device, bool mapped) {
  const DType code = plan.first().format->code;
  Slot slot{plan.rows, plan.columns / values_per_element(code), plan.has_halves, zero_code(code)};
  if (plan.stays_transposed()) std::swap(slot.rows, slot.columns);
  const std::vector<Plane> planes = planes_of_codes(plan);
  const Tensor codes =
      mapped ? Stack{code, {plan.count, slot.rows, slot.columns}, {as_one_tensor(planes).value()}}
                   .map()
             : load_planes(planes, plan.count, slot, device);
  return plan.stays_transposed() ? codes.transposed() : codes;
}

// Of planes with one column: [count, rows].
Tensor load_column(const Plan& plan, std::optional<Plane> Matrix::*column, const Slot& slot,
                   std::optional<Device> device) {
  const auto pick = [&](const Matrix& matrix) { return (matrix.*column).value(); };
  Tensor tensor = load_planes(plan.planes(pick), plan.count, slot, device);
  tensor.shape = {tensor.shape[0], tensor.shape[1]};
  tensor.strides = {tensor.strides[0], 1};
  return tensor;
}

Projection load_projection(const Plan& plan, std::optional<Device> device, bool mapped) {
  const Matrix& first = plan.first();
  Projection projection{"", load_codes(plan, device, mapped)};
  if (first.bias) {
    projection.bias = load_column(plan, &Matrix::bias, {plan.rows, 1, plan.has_halves}, device);
  }
  if (first.global_scale) {
    projection.global_scale =
        load_column(plan, &Matrix::global_scale, {first.global_scale->rows, 1}, device);
  }
  if (!first.scales) return projection;
  // Padding never starts a block of 32 or more.
  const bool by_row = first.block.rows == 1;
  Slot slot{by_row ? plan.rows : first.scales->rows, blocks_of(plan.columns, first.block.columns),
            by_row && plan.has_halves};
  const auto scales = [](const Matrix& matrix) { return loaded_scales(matrix).value(); };
  projection.scales = load_planes(plan.planes(scales), plan.count, slot, device);
  if (plan.has_zero_points) {
    slot.filler = kMiddleNibble;
    projection.zero_points =
        load_planes(plan.planes(zero_points_or_middle), plan.count, slot, device);
  }
  return projection;
}

bool any_has_zero_points(const std::vector<Matrix>& matrices) {
  return std::ranges::any_of(matrices, [](const Matrix& m) { return m.zero_points.has_value(); });
}

}  // namespace

ExpertsSpec load_experts(const StoredExperts& experts, ExpertRange own,
                         std::optional<Device> device) {
  const Matrix& first = experts.gate_up.front();
  check_projection(experts.gate_up, first);
  check_projection(experts.down, first);

  const std::int64_t multiple = expert_width_multiple(first.format->code);
  const std::int64_t width = blocks_of(experts.down.front().shape.columns, multiple) * multiple;
  const bool has_zero_points =
      any_has_zero_points(experts.gate_up) || any_has_zero_points(experts.down);
  const std::size_t each = experts.gate_up.size() / experts.down.size();
  const Plan in{std::span(experts.gate_up).subspan(own.first * each, own.count * each),
                own.count,
                first.shape.is_joined ? 2 * width : width,
                first.shape.columns,
                first.shape.is_joined && !experts.interleaved,
                has_zero_points};
  const Plan out{std::span(experts.down).subspan(own.first, own.count),
                 own.count,
                 first.shape.columns,
                 width,
                 false,
                 has_zero_points};
  // Both or neither: a layer whose experts are copied anyway should not depend on its file.
  const bool mapped = device == Device::cpu() && experts.is_stacked && !in.is_padded() &&
                      as_one_tensor(planes_of_codes(in)) && as_one_tensor(planes_of_codes(out));
  const Projection gate_up = load_projection(in, device, mapped);
  const Projection down = load_projection(out, device, mapped);
  return {.gate_up = gate_up.weights,
          .down = down.weights,
          .gate_up_scale = gate_up.scales,
          .down_scale = down.scales,
          .gate_up_bias = gate_up.bias,
          .down_bias = down.bias,
          .interleaved = experts.interleaved,
          .gate_up_zero_point = gate_up.zero_points,
          .down_zero_point = down.zero_points,
          .gate_up_global_scale = gate_up.global_scale,
          .down_global_scale = down.global_scale};
}

Tensor decode(const Matrix& matrix) {
  const std::int64_t rows = matrix.shape.rows;
  const std::int64_t columns = matrix.shape.columns;
  const Plan plan{{&matrix, 1}, 1, rows, columns, false, matrix.zero_points.has_value()};
  Projection projection = load_projection(plan, Device::cpu(), false);
  projection.block = {matrix.block.rows == 0 ? rows : matrix.block.rows,
                      matrix.block.columns == 0 ? columns : matrix.block.columns};
  Tensor weights = Tensor::empty(DType::kF32, {rows, columns});
  std::ranges::transform(reference::weights_of(projection, 0).values,
                         static_cast<float*>(weights.data),
                         [](double weight) { return static_cast<float>(weight); });
  return weights;
}

}  // namespace moefuse::checkpoint
