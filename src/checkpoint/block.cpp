#include "checkpoint/block.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "core/argument.h"

namespace moefuse::checkpoint {
namespace {

constexpr std::array kWeightTypes = {DType::kF32, DType::kF16, DType::kBF16, DType::kF8E4M3};

// A language model, one without its head, and the two ways that multimodal models wrap one.
constexpr std::array<std::string_view, 4> kLayerLists = {
    "model.layers.", "layers.", "model.language_model.layers.", "language_model.model.layers."};

std::string for_expert(std::string_view pattern, std::int64_t expert) {
  return fmt::format(fmt::runtime(pattern), expert);
}

std::int64_t blocks(std::int64_t size) { return (size + kScaleBlock - 1) / kScaleBlock; }

void require_shape(const StoredTensor& tensor, const Shape& shape, std::string_view source) {
  if (tensor.shape == shape) return;
  fail_in(tensor.file->path(), "{}: expected shape [{}] from {}, got [{}]", tensor.name,
          fmt::join(shape, ", "), source, fmt::join(tensor.shape, ", "));
}

// For tensors that are widened to F32.
void require_floats(const StoredTensor& tensor) {
  if (tensor.format != kE8M0) tensor.dtype(kFloatTypes);
}

}  // namespace

Block::Block(const Description& description, Store& store)
    : description_(description), store_(store) {
  const auto* const found = std::ranges::find_if(
      kLayerLists, [&](std::string_view list) { return store.has_names_under(list); });
  const std::string_view list = found == kLayerLists.end() ? kLayerLists.front() : *found;
  const auto prefix_of = [&](const Layout& layout) {
    return fmt::format("{}{}.{}.", list, description.layer, layout.block);
  };
  // The best fit need not be whole, so that a missing tensor is reported under its right name.
  layout_ = std::ranges::max(description.family.layouts, {}, [&](const Layout& layout) {
    const std::array names = {layout.router, layout.experts.gate, layout.experts.down};
    return std::ranges::count_if(names, [&](std::string_view name) {
      return store.contains(prefix_of(layout) + for_expert(name, 0));
    });
  });
  prefix_ = prefix_of(layout_);
}

const StoredTensor& Block::take(std::string_view name, const Shape& shape) const {
  const StoredTensor& tensor = store_.take(prefix_ + std::string(name));
  require_shape(tensor, shape, "config.json");
  return tensor;
}

// The down matrices of `count` experts, or else their gate and up matrices.
Stack Block::projection(const ExpertNames& names, bool down, std::int64_t count,
                        std::int64_t width) const {
  const std::int64_t hidden = description_.hidden_width;
  Stack stack{.shape = down ? Dims{count, hidden, width} : Dims{count, 2 * width, hidden}};
  if (names.storage == ExpertNames::Storage::kStacked) {
    stack.parts = {take(down ? names.down : names.gate, {stack.shape.begin(), stack.shape.end()})};
  } else {
    for (std::int64_t expert = 0; expert < count; ++expert) {
      if (down) {
        stack.parts.push_back(take(for_expert(names.down, expert), {hidden, width}));
      } else {
        stack.parts.push_back(take(for_expert(names.gate, expert), {width, hidden}));
        stack.parts.push_back(take(for_expert(names.up, expert), {width, hidden}));
      }
    }
  }
  stack.dtype = stack.parts.front().dtype(kWeightTypes);
  for (const StoredTensor& part : stack.parts) part.dtype(std::array{stack.dtype});
  return stack;
}

Stack Block::scales_of(const Stack& weights) const {
  Stack scales;
  std::int64_t rows = 0;
  for (const StoredTensor& part : weights.parts) {
    Shape shape = part.shape;
    std::transform(shape.end() - 2, shape.end(), shape.end() - 2, blocks);
    rows += shape.size() == 3 ? shape[0] * shape[1] : shape[0];

    const StoredTensor& scale = store_.take(part.name + "_scale_inv");
    // Transformers drops the axes of size 1 when it splits stacked experts to save them.
    Shape squeezed = shape;
    std::erase(squeezed, 1);
    if (scale.shape != squeezed) {
      require_shape(scale, shape, fmt::format("blocks of {0} x {0}", kScaleBlock));
    }
    require_floats(scale);
    scales.parts.push_back(scale);
  }
  scales.shape = {weights.shape[0], rows / weights.shape[0], blocks(weights.shape[2])};
  return scales;
}

ExpertsSpec Block::read_experts(const ExpertNames& names, std::int64_t count, std::int64_t width,
                                std::optional<Device> device) const {
  const Stack gate_up = projection(names, /*down=*/false, count, width);
  const Stack down = projection(names, /*down=*/true, count, width);
  down.parts.front().dtype(std::array{gate_up.dtype});
  ExpertsSpec spec{.gate_up = gate_up.load(device),
                   .down = down.load(device),
                   .activation = description_.activation};
  if (gate_up.dtype != DType::kF8E4M3) return spec;

  // Otherwise one block of scales would hold both gate rows and up rows.
  if (names.storage == ExpertNames::Storage::kStacked && width % kScaleBlock != 0) {
    const StoredTensor& tensor = gate_up.parts.front();
    fail_in<ArgumentError>(tensor.file->path(),
                           "{}: expected stacked FP8 experts a multiple of {} wide, got {}",
                           tensor.name, kScaleBlock, width);
  }
  spec.gate_up_scale = scales_of(gate_up).load(device);
  spec.down_scale = scales_of(down).load(device);
  return spec;
}

LayerSpec Block::read(std::optional<Device> device) const {
  const std::int64_t count = description_.routing.num_experts;
  const std::int64_t hidden = description_.hidden_width;
  const StoredTensor& router = take(layout_.router, {count, hidden});
  LayerSpec spec{
      .router_weight = Stack{router.dtype(kFloatTypes), {count, hidden}, {router}}.load(device),
      .routing = description_.routing,
      .experts = read_experts(layout_.experts, count, description_.expert_width, device)};
  if (!layout_.selection_bias.empty()) {
    const StoredTensor& bias = take(layout_.selection_bias, {count});
    require_floats(bias);
    spec.selection_bias = Stack{DType::kF32, {count}, {bias}}.load(device);
  }
  if (description_.shared_width > 0) {
    spec.shared = read_experts(layout_.shared, 1, description_.shared_width, device);
  }
  return spec;
}

}  // namespace moefuse::checkpoint
