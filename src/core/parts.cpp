#include "core/parts.h"

namespace moefuse {
namespace {

// Where two sides would give the same number of blocks, both cover the whole axis.
std::optional<std::int64_t> block_side(std::int64_t width, std::int64_t blocks, bool may_be_one) {
  for (const int side : {kScaleBlock, kScaleBlock / 2, kSmallScaleBlock}) {
    if ((width + side - 1) / side == blocks) return side;
  }
  if (may_be_one && blocks == width) return 1;
  return blocks == 1 ? std::optional(width) : std::nullopt;
}

// Its rows are `parts` matrices, each of which starts its own blocks, unless one scale serves all.
Projection with_block(Projection projection, int parts = 1) {
  if (auto& global = projection.global_scale; global && global->rank() == 1) {
    global->strides = {global->strides[0], 1};
    global->shape = {global->shape[0], 1};
  }
  const std::optional<Tensor>& scales = projection.scales;
  if (!scales || scales->rank() != 3 || scales->shape[0] != projection.weights.shape[0]) {
    return projection;
  }
  if (projection.format().has_global_scale) {
    const Dims& shape = scales->shape;
    if (shape[1] == projection.rows() && shape[2] * kFp8ScaleColumns == projection.columns()) {
      projection.block = {1, kFp8ScaleColumns};
    }
    return projection;
  }
  if (scales->shape[1] == 1) parts = 1;
  const auto rows = block_side(projection.rows() / parts, scales->shape[1] / parts, true);
  const auto columns = block_side(projection.columns(), scales->shape[2], false);
  if (rows && columns && scales->shape[1] % parts == 0) projection.block = {*rows, *columns};
  return projection;
}

// The gate's rows are number 0, and up's are number 1.
Projection half_of(Projection both, int index, bool alternates) {
  const auto narrow = [&](Tensor& tensor) {
    const std::int64_t rows = tensor.shape[1] / 2;
    if (rows == 0) return;
    const std::int64_t first = alternates ? index : index * rows;
    tensor = tensor.slice(1, first, first + rows);
    if (alternates) tensor.strides[1] *= 2;
  };
  narrow(both.weights);
  for (auto* part : {&both.scales, &both.bias, &both.zero_points, &both.global_scale}) {
    if (*part) narrow(**part);
  }
  return both;
}

}  // namespace

bool is_transposed(const Tensor& tensor) {
  const int last = tensor.rank() - 1;
  return last > 0 && tensor.strides.rank() == tensor.rank() && tensor.shape[last] > 1 &&
         tensor.strides[last] != 1 && tensor.strides[last - 1] == 1;
}

std::vector<Projection> stored_projections(const ExpertsSpec& spec) {
  const int parts = spec.activation.has_gate() && !spec.interleaved && !spec.up ? 2 : 1;
  std::vector all = {with_block({"gate_up", spec.gate_up, spec.gate_up_scale, spec.gate_up_bias,
                                 spec.gate_up_zero_point, spec.gate_up_global_scale},
                                parts)};
  // Taller blocks could mean stored rows, or gate and up rows apart.
  const std::int64_t height = all[0].block.value_or(ScaleBlock{}).rows;
  if (spec.interleaved && height > 1 && height < all[0].rows()) all[0].block.reset();
  if (spec.up)
    all.push_back(with_block(
        {"up", *spec.up, spec.up_scale, spec.up_bias, spec.up_zero_point, spec.up_global_scale}));
  all.push_back(with_block({"down", spec.down, spec.down_scale, spec.down_bias,
                            spec.down_zero_point, spec.down_global_scale}));
  return all;
}

Bank::Bank(const ExpertsSpec& spec)
    : activation(spec.activation),
      precise(spec.precise),
      asks_for_fp8(spec.activations == ActivationFormat::kFp8),
      weight_on_input(spec.weight_on_input),
      identity_experts(spec.identity_experts),
      num_ids(spec.num_ids()),
      expert_map(spec.expert_map),
      output_scale(spec.output_scale) {
  const std::vector<Projection> stored = stored_projections(spec);
  const bool is_joined = activation.has_gate() && !spec.up;
  gate = is_joined ? half_of(stored[0], 0, spec.interleaved) : stored[0];
  up = is_joined ? half_of(stored[0], 1, spec.interleaved) : stored[stored.size() - 2];
  down = stored.back();
  if (spec.interleaved) interleaved = stored[0];
}

bool Bank::takes_fp8_activations() const {
  const auto fits = [&](const Projection& projection) {
    const ScaleBlock block = projection.block.value_or(ScaleBlock{});
    if (projection.weights.dtype == DType::kF4E2M1x2) {
      return asks_for_fp8 && block.rows == 1 && projection.scales.value().dtype == DType::kF8E8M0;
    }
    return projection.weights.dtype == DType::kF8E4M3 &&
           (block.columns >= projection.columns() ||
            std::min(block.rows, block.columns) >= kScaleBlock);
  };
  return !precise && fits(up) && fits(down);
}

LayerSpec with_activations(LayerSpec spec, std::optional<ActivationFormat> format) {
  spec.experts.activations = format;
  if (spec.shared && spec.shared->down.dtype == DType::kF4E2M1x2) spec.shared->activations = format;
  return spec;
}

Router::Router(const LayerSpec& spec)
    : weight(spec.has_router_weight() ? std::optional(spec.router_weight) : std::nullopt),
      routing(spec.routing),
      selection_bias(spec.selection_bias),
      logit_bias(spec.logit_bias),
      expert_scale(spec.expert_scale),
      expert_table(spec.expert_table),
      shared_gate(spec.shared_gate) {}

}  // namespace moefuse
