// The checks of what goes with a projection's weights.
#include <string>

#include "core/argument.h"
#include "core/fail.h"
#include "core/parts.h"
#include "core/validate.h"

namespace moefuse {
namespace {

constexpr std::array kScaleTypes = {DType::kF32, DType::kF16, DType::kBF16, DType::kF8E8M0};

std::string_view scale_axes(const ExpertsSpec& spec, std::string_view projection) {
  if (projection == "down") return "[E, ceil(H/R), ceil(I/C)] with R = 1, 32, 64, 128 or all rows";
  if (spec.interleaved) return "[E, 2I/R, ceil(H/C)] with R = 1 or all interleaved rows";
  return spec.activation.has_gate() && !spec.up
             ? "[E, 2 ceil(I/R), ceil(H/C)] with R = 1, 32, 64, 128 or all rows"
             : "[E, ceil(I/R), ceil(H/C)] with R = 1, 32, 64, 128 or all rows";
}

std::string shape_or_none(const std::optional<Tensor>& tensor) {
  return tensor ? "shape " + to_string(tensor->shape) : "none";
}

void check_scales(const Projection& projection, const ExpertsSpec& spec, const Argument& weights) {
  const std::string name = fmt::format("{}_scale", weights.name);
  const Format& format = projection.format();
  if (format.scales != Scales::kInTensor) {
    if (!projection.scales) return;
    fail("{}: expected none with {} weights, got {}", name, to_string(format.code),
         shape_or_none(projection.scales));
  }
  if (!projection.scales || !projection.block) {
    const std::string axes = format.has_global_scale
                                 ? "[E, rows, columns/16]"
                                 : fmt::format("{} and C = 32, 64, 128 or all columns",
                                               scale_axes(spec, projection.name));
    fail("{}: expected shape {}, for {} weights of shape {}, got {}", name, axes,
         to_string(format.code), to_string(weights.tensor.shape),
         projection.scales ? to_string(projection.scales->shape) : "none");
  }
  const Argument scales{name, *projection.scales};
  if (!format.has_global_scale) scales.has_dtype(kScaleTypes);
  scales.is_on_device_of(weights).has_rows();
}

void check_zero_points(const Projection& projection, const ExpertsSpec& spec,
                       const Argument& weights) {
  const std::string name = fmt::format("{}_zero_point", weights.name);
  const bool has_them = projection.format().may_have_zero_points && spec.gate_up_zero_point;
  if (projection.zero_points.has_value() != has_them) {
    fail("{}: expected zero points for every projection of INT4 weights, or for none, got {}", name,
         shape_or_none(projection.zero_points));
  }
  if (!projection.zero_points || !projection.scales) return;
  const Tensor& points = *projection.zero_points;
  Argument{name, points}
      .has_shape(projection.scales->shape, "of the scales")
      .has_dtype(DType::kU8)
      .is_on_device_of(weights)
      .has_rows();
  for (int axis = 0; axis < 2; ++axis) {
    if (points.shape[axis] == 1 || points.strides[axis] == projection.scales->strides[axis])
      continue;
    fail("{}: expected the strides of the scales, {}, got {}", name,
         to_string(projection.scales->strides), to_string(points.strides));
  }
}

void check_global_scale(const Projection& projection, bool has_both, const Argument& weights) {
  const std::string name = fmt::format("{}_global_scale", weights.name);
  const bool is_needed = projection.format().has_global_scale;
  if (projection.global_scale.has_value() != is_needed) {
    fail("{}: expected {} with {} weights, got {}", name,
         is_needed ? "one for each expert" : "none", projection.format().name,
         shape_or_none(projection.global_scale));
  }
  if (!projection.global_scale) return;
  const Tensor& scales = *projection.global_scale;
  const int count = has_both && scales.rank() == 2 && scales.shape[1] == 2 ? 2 : 1;
  Argument{name, scales}
      .has_shape({weights.tensor.shape[0], count}, has_both ? "[E, 2] or [E, 1]" : "[E, 1]")
      .has_dtype(DType::kF32)
      .is_on_device_of(weights)
      .has_rows();
}

}  // namespace

void validate_projections(const ExpertsSpec& spec, const std::string& prefix) {
  const std::vector<Projection> projections = stored_projections(spec);
  for (const Projection& projection : projections) {
    const std::string name = prefix + std::string(projection.name);
    const Argument weights{name, projection.weights};
    const bool is_down = projection.name == "down";
    const bool has_both = !is_down && projection.rows() > spec.expert_width();
    check_scales(projection, spec, weights);
    if (projection.format().has_global_scale != projections[0].format().has_global_scale) {
      fail("{}_scale: expected scales of the format {}, like gate_up's, got those of {}", name,
           projections[0].format().name, projection.format().name);
    }
    check_zero_points(projection, spec, weights);
    check_global_scale(projection, has_both, weights);
    if (!projection.bias) continue;
    check_floats({name + "_bias", *projection.bias}, {spec.num_experts(), projection.rows()},
                 is_down    ? "[E, H]"
                 : has_both ? "[E, 2I]"
                            : "[E, I]",
                 weights);
  }
}

}  // namespace moefuse
