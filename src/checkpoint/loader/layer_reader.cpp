#include "checkpoint/loader/layer_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "core/argument.h"

namespace moefuse::checkpoint {
namespace {

constexpr std::array<std::string_view, 6> kLayerLists = {
    "model.layers.",                 // A language model,
    "layers.",                       // without its head,
    "model.language_model.layers.",  // or inside a multimodal one.
    "language_model.model.layers.",
    "language_model.model.blocks.",  // Kimi-K2.5, as Transformers saves it.
    "backbone.layers."};             // Nemotron.

std::string layer_prefix(const Store& store, int layer) {
  const auto* const found = std::ranges::find_if(
      kLayerLists, [&](std::string_view list) { return store.has_names_under(list); });
  return fmt::format("{}{}.", found == kLayerLists.end() ? kLayerLists.front() : *found, layer);
}

// Enough to tell layouts apart, and one in each module that a layout touches.
std::vector<std::string_view> landmarks(const Layout& layout) {
  std::vector names = {layout.router, layout.selection_bias, layout.experts.gate,
                       layout.experts.down, layout.shared.gate};
  std::erase(names, "");
  return names;
}

std::vector<std::string_view> gate_up_names(const ExpertNames& names) {
  if (names.up.empty()) return {names.gate};
  return {names.gate, names.up};
}

// Otherwise one block of scales would hold both gate rows and up rows.
void require_whole_blocks(const Matrix& gate_up, std::int64_t width) {
  if (!gate_up.scales || gate_up.block.rows == 0 || width % gate_up.block.rows == 0) return;
  fail_in<ArgumentError>(gate_up.values.file->path(),
                         "{}: expected stacked FP8 experts a multiple of {} wide, got {}",
                         gate_up.values.name, gate_up.block.rows, width);
}

std::span<float> floats_of(const Tensor& tensor) {
  return {static_cast<float*>(tensor.data), static_cast<std::size_t>(tensor.num_elements())};
}

}  // namespace

LayerReader::LayerReader(const Description& description, Store& store)
    : description_(description), store_(store), layer_(layer_prefix(store, description.layer)) {
  // The best fit need not be whole, so that a missing tensor is reported under its right name.
  whole_layout_ = std::ranges::max(description.family.layouts, {}, [&](const Layout& layout) {
    return std::ranges::count_if(landmarks(layout), [&](std::string_view name) {
      return store.has_names_under(full_name(layout, name));
    });
  });
  layout_ = description.parts_of(whole_layout_);
}

void LayerReader::require_all_read() const {
  for (const std::string& prefix : prefixes_of(whole_layout_)) store_.require_all_taken(prefix);
}

std::set<std::string> LayerReader::prefixes_of(const Layout& layout) const {
  std::set<std::string> prefixes;
  for (const std::string_view name : landmarks(layout)) {
    const std::string full = full_name(layout, name);
    prefixes.insert(full.substr(0, full.find('.', layer_.size()) + 1));
  }
  return prefixes;
}

std::string LayerReader::full_name(const Layout& layout, std::string_view name,
                                   std::int64_t expert) const {
  const std::string numbered = fmt::format(fmt::runtime(name), expert);
  if (name.starts_with(kBeside)) return layer_ + numbered.substr(kBeside.size());
  return fmt::format("{}{}.{}", layer_, layout.block, numbered);
}

const StoredTensor& LayerReader::take(std::string_view name, const Shape& shape) const {
  const StoredTensor& tensor = store_.take(full_name(layout_, name));
  // ERNIE stores its bias as one row.
  if (shape.size() != 1 || tensor.shape != Shape{1, shape.front()}) require_shape(tensor, shape);
  return tensor;
}

std::optional<Tensor> LayerReader::read_floats(std::string_view name, const Dims& shape,
                                               std::optional<Device> device) const {
  if (name.empty()) return std::nullopt;
  const StoredTensor& tensor = take(name, {shape.begin(), shape.end()});
  return Stack{tensor.dtype(kFloatTypes), shape, {tensor}}.load(device);
}

// Each own expert's matrices in turn.
std::vector<Matrix> LayerReader::take_matrices(const StoredBank& bank,
                                               const std::vector<std::string_view>& names,
                                               const Shape& shape) const {
  const auto take_one = [&](std::string_view name, std::int64_t expert, const Shape& whole) {
    return take_matrix(store_, description_.quantisation, full_name(layout_, name, expert), whole,
                       bank.names.transposed);
  };
  const std::int64_t stored = bank.count + (names.front() == bank.names.gate ? bank.spare : 0);
  const std::int64_t first = bank.own.first;
  const std::int64_t end = first + bank.own.count;
  std::vector<Matrix> parts;
  if (bank.names.storage == ExpertNames::Storage::kApart) {
    for (std::int64_t expert = 0; expert < stored; ++expert) {
      for (const std::string_view name : names) {
        if (expert >= first && expert < end) {
          parts.push_back(take_one(name, expert, shape));
        } else if (expert < bank.count || store_.contains(full_name(layout_, name, expert))) {
          take_one(name, expert, shape);
        }
      }
    }
    return parts;
  }

  std::vector<Matrix> stacks;
  for (const std::string_view name : names) {
    const std::string full = full_name(layout_, name);
    const bool lacks_spares =
        store_.contains(full) && store_.take(full).shape == Shape{bank.count, shape[0], shape[1]};
    const std::int64_t count = lacks_spares ? bank.count : stored;
    stacks.push_back(take_one(name, 0, {count, shape[0], shape[1]}).slice(first, end));
  }
  if (stacks.size() == 1) return stacks;
  for (std::int64_t expert = 0; expert < bank.own.count; ++expert) {
    for (const Matrix& stack : stacks) parts.push_back(stack.slice(expert, expert + 1));
  }
  return parts;
}

ExpertsSpec LayerReader::read_experts(const StoredBank& bank, std::optional<Device> device) const {
  const ExpertNames& names = bank.names;
  const std::int64_t hidden =
      description_.latent_width != 0 ? description_.latent_width : description_.hidden_width;
  const std::int64_t rows = bank.activation.has_gate() ? 2 * bank.width : bank.width;
  const std::int64_t stored_rows = names.up.empty() ? rows : bank.width;
  const std::vector<Matrix> parts =
      take_matrices(bank, gate_up_names(names), {stored_rows, hidden});
  if (stored_rows > bank.width) require_whole_blocks(parts.front(), bank.width);

  const std::vector<Matrix> down_parts = take_matrices(bank, {names.down}, {hidden, bank.width});
  // Both or neither: a layer whose experts are copied anyway should not depend on its file.
  const bool mapped = device == Device::cpu() && names.storage == ExpertNames::Storage::kStacked &&
                      can_be_mapped(parts) && can_be_mapped(down_parts);
  const Projection gate_up = load_projection(parts, {bank.own.count, rows, hidden}, device, mapped);
  const Projection down =
      load_projection(down_parts, {bank.own.count, hidden, bank.width}, device, mapped);
  const auto bias = [&](std::string_view name, std::int64_t width) -> std::optional<Tensor> {
    const std::optional<Tensor> all = read_floats(name, {bank.count, width}, device);
    if (!all) return std::nullopt;
    if (!device) return Tensor::view(nullptr, all->dtype, {bank.own.count, width});
    return all->slice(0, bank.own.first, bank.own.first + bank.own.count);
  };
  return {.gate_up = gate_up.weights,
          .down = down.weights,
          .activation = bank.activation,
          .gate_up_scale = gate_up.scales,
          .down_scale = down.scales,
          .gate_up_bias = bias(names.gate_bias, rows),
          .down_bias = bias(names.down_bias, hidden),
          .interleaved = names.interleaved};
}

Tensor LayerReader::read_router(std::optional<Device> device) const {
  const std::int64_t hidden = description_.hidden_width;
  const Dims shape = {description_.routing.num_experts, hidden};
  if (layout_.router_gain.empty()) return read_floats(layout_.router, shape, device).value();

  const StoredTensor& router = take(layout_.router, {shape[0], hidden});
  const StoredTensor& gain = take(layout_.router_gain, {hidden});
  for (const StoredTensor* tensor : {&router, &gain}) tensor->dtype(kFloatTypes);
  if (!device) return Tensor::view(nullptr, DType::kF32, shape);
  const Tensor weights = Stack{DType::kF32, shape, {router}}.load(Device::cpu());
  const Tensor gains = Stack{DType::kF32, {hidden}, {gain}}.load(Device::cpu());
  const float root = std::sqrt(static_cast<float>(hidden));
  std::size_t index = 0;
  for (float& weight : floats_of(weights)) weight *= floats_of(gains)[index++ % hidden] / root;
  return weights.to(*device);
}

Tensor LayerReader::read_selection_bias(std::optional<Device> device) const {
  const std::int64_t count = description_.routing.num_experts;
  Stack stack{DType::kF32, {count}, {take(layout_.selection_bias, {count})}};
  if (!layout_.image_bias.empty() && store_.contains(full_name(layout_, layout_.image_bias))) {
    stack.shape = {2, count};
    stack.parts.push_back(take(layout_.image_bias, {count}));
  }
  for (const StoredTensor& part : stack.parts) part.dtype(kFloatTypes);
  return stack.load(device);
}

LayerSpec LayerReader::read(std::optional<Device> device, Rank rank) const {
  const Routing& routing = description_.routing;
  const int identities = description_.identity_experts;
  LayerSpec spec{
      .router_weight = read_router(device),
      .routing = routing,
      .experts = read_experts({layout_.experts, description_.activation,
                               routing.num_experts - identities, description_.expert_width,
                               identities, experts_of(rank, routing.num_experts - identities)},
                              device),
      .logit_bias = read_floats(layout_.logit_bias, {routing.num_experts}, device),
      .shared_gate = read_floats(layout_.shared_gate, {1, description_.hidden_width}, device),
      .expert_scale = read_floats(layout_.expert_scale, {routing.num_experts}, device)};
  // A gain goes with a norm, and latent experts with a projection.
  spec.router_has_own_input = !layout_.router_gain.empty() || description_.latent_width != 0;
  spec.experts.weight_on_input = description_.family.weight_on_input;
  spec.experts.identity_experts = identities;
  if (!layout_.selection_bias.empty()) spec.selection_bias = read_selection_bias(device);
  if (!layout_.table.empty()) {
    const Dims shape = {description_.table_rows, routing.top_k};
    const StoredTensor& table = take(layout_.table, {shape[0], shape[1]});
    spec.expert_table =
        Stack{table.dtype(std::array{DType::kI32, DType::kI64}), shape, {table}}.load(device);
  }
  if (!layout_.shared.gate.empty()) {
    spec.shared = read_experts(
        {layout_.shared, description_.shared_activation, 1, description_.shared_width}, device);
  }
  const LatentNames& latent = layout_.latent;
  for (const std::string_view module : {latent.down, latent.norm, latent.up, latent.shared}) {
    if (!module.empty()) store_.leave(full_name(layout_, module) + ".");
  }
  return spec;
}

}  // namespace moefuse::checkpoint
