#include "core/layout.h"

#include <initializer_list>

namespace moefuse {
namespace {

std::optional<std::int64_t> block_side(std::int64_t width, std::int64_t blocks,
                                       std::initializer_list<std::int64_t> sides) {
  for (const std::int64_t side : sides) {
    if ((width + side - 1) / side == blocks) return side;
  }
  return blocks == 1 ? std::optional(width) : std::nullopt;
}

std::optional<ScaleBlock> block_of(const Tensor& weights, const std::optional<Tensor>& scales,
                                   int parts) {
  if (!scales || scales->rank() != 3 || scales->shape[0] != weights.shape[0]) return std::nullopt;
  if (scales->shape[1] == 1) parts = 1;
  if (scales->shape[1] % parts != 0) return std::nullopt;
  const auto rows = block_side(weights.shape[1] / parts, scales->shape[1] / parts,
                               {kScaleBlock, kHalfScaleBlock, kSmallScaleBlock, 1});
  const auto columns =
      block_side(weights.shape[2] * values_per_element(weights.dtype), scales->shape[2],
                 {kScaleBlock, kHalfScaleBlock, kSmallScaleBlock});
  if (!rows || !columns) return std::nullopt;
  return ScaleBlock{*rows, *columns};
}

}  // namespace

bool is_transposed(const Tensor& tensor) {
  const int last = tensor.rank() - 1;
  return last > 0 && tensor.strides.rank() == tensor.rank() && tensor.shape[last] > 1 &&
         tensor.strides[last] != 1 && tensor.strides[last - 1] == 1;
}

std::optional<ScaleBlock> gate_up_block(const ExpertsSpec& spec) {
  const auto block = block_of(spec.gate_up, spec.gate_up_scale, gate_up_parts(spec));
  // Taller blocks could mean stored rows, or gate and up rows apart.
  if (block && spec.interleaved && block->rows > 1 && block->rows < spec.gate_up.shape[1]) {
    return std::nullopt;
  }
  return block;
}

std::optional<ScaleBlock> down_block(const ExpertsSpec& spec) {
  return block_of(spec.down, spec.down_scale, 1);
}

bool takes_fp8_activations(const ExpertsSpec& spec) {
  const auto fits = [](const std::optional<ScaleBlock>& block, int depth) {
    return block && (block->columns >= depth ||
                     (block->rows >= kScaleBlock && block->columns >= kScaleBlock));
  };
  return spec.gate_up.dtype == DType::kF8E4M3 && !spec.precise &&
         fits(gate_up_block(spec), spec.hidden_width()) &&
         fits(down_block(spec), spec.expert_width());
}

}  // namespace moefuse
