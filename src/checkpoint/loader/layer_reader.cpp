#include "checkpoint/loader/layer_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "checkpoint/loader/stack.h"
#include "core/argument.h"
#include "reference/reference.h"

namespace moefuse::checkpoint {
namespace {

constexpr std::array<std::string_view, 6> kLayerLists = {
    "model.layers.",                 // A language model,
    "layers.",                       // without its head,
    "model.language_model.layers.",  // or inside a multimodal one.
    "language_model.model.layers.",
    "language_model.model.blocks.",  // Kimi-K2.5, as Transformers saves it.
    "backbone.layers."};             // Nemotron.

// What the layer's names may start with, the usual way first.
std::vector<std::string> layer_prefixes(const Description& description) {
  std::vector<std::string> prefixes;
  for (const std::string_view list : kLayerLists) {
    prefixes.push_back(fmt::format("{}{}.", list, description.layer));
  }
  // DeepSeek-V4 numbers its draft layers anew.
  if (description.draft) prefixes.push_back(fmt::format("mtp.{}.", *description.draft));
  return prefixes;
}

std::string layer_prefix(const Store& store, const Description& description,
                         const std::filesystem::path& folder) {
  const std::vector<std::string> prefixes = layer_prefixes(description);
  for (const std::string& prefix : prefixes) {
    if (store.has_names_under(prefix)) return prefix;
  }
  // Transformers and most quantisers drop it, and leave the config as it was.
  if (description.draft) {
    fail("layer: expected an MoE layer of {}, got {}, a draft layer whose tensors were left out",
         folder.string(), description.layer);
  }
  return prefixes.front();
}

// Enough to tell layouts apart, and one in each module that a layout touches.
std::vector<std::string_view> landmarks(const Layout& layout) {
  std::vector names = {layout.router, layout.selection_bias, layout.experts.gate,
                       layout.experts.down, layout.shared.gate};
  std::erase(names, "");
  return names;
}

}  // namespace

LayerReader::LayerReader(const Description& description, const std::filesystem::path& folder)
    : description_(description),
      store_(folder, layer_prefixes(description)),
      layer_(layer_prefix(store_, description, folder)) {
  // The best fit need not be whole, so that a missing tensor is reported under its right name.
  whole_layout_ =
      std::ranges::max(stored_layouts(description.family), {}, [&](const Layout& layout) {
        return std::ranges::count_if(landmarks(layout), [&](std::string_view name) {
          return store_.has_names_under(stem_of(full_name(layout, name)));
        });
      });
  layout_ = description.parts_of(whole_layout_);
}

std::set<std::string> LayerReader::files() const {
  std::set<std::string> files;
  for (const std::string& prefix : prefixes_of(layout_)) files.merge(store_.files_under(prefix));
  return files;
}

Recipes LayerReader::recipes() const {
  const auto recipe_of = [](const std::optional<StoredExperts>& experts) -> std::optional<Recipe> {
    if (!experts || !experts->gate_up.front().format->is_quantised()) return std::nullopt;
    return experts->gate_up.front().recipe;
  };
  return {recipe_of(routed_), recipe_of(shared_)};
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
  if (layout.block.empty()) return layer_ + numbered;
  return fmt::format("{}{}.{}", layer_, layout.block, numbered);
}

const StoredTensor& LayerReader::take(std::string_view name, const Shape& shape) {
  const StoredTensor& tensor = store_.take(full_name(layout_, name));
  // ERNIE stores its bias as one row.
  if (shape.size() != 1 || tensor.shape != Shape{1, shape.front()}) require_shape(tensor, shape);
  return tensor;
}

std::optional<Tensor> LayerReader::read_floats(std::string_view name, const Dims& shape,
                                               std::optional<Device> device) {
  if (name.empty()) return std::nullopt;
  const StoredTensor& tensor = take(name, {shape.begin(), shape.end()});
  return Stack{tensor.dtype(kFloatTypes), shape, {tensor}}.load(device);
}

// A matrix that reads the hidden states. If a writer has quantised it, it is decoded.
std::optional<Tensor> LayerReader::read_linear(std::string_view name, std::int64_t rows,
                                               std::optional<Device> device) {
  if (name.empty()) return std::nullopt;
  const Dims shape = {rows, description_.hidden_width};
  const bool has_bias = name == layout_.router && !layout_.logit_bias.empty();
  const Matrix matrix =
      take_matrix(Module(store_, full_name(layout_, name)), description_.quantisation,
                  {.rows = rows, .columns = shape[1], .has_bias = has_bias});
  if (!matrix.format->is_quantised()) {
    return Stack{matrix.codes.dtype, shape, {matrix.codes.stored}}.load(device);
  }
  return device ? decode(matrix).to(*device) : Tensor::view(nullptr, DType::kF32, shape);
}

Module LayerReader::module_of(const StoredBank& bank, std::string_view name, std::int64_t expert) {
  std::string full = full_name(layout_, name, expert);
  if (bank.names.storage == ExpertNames::Storage::kApart) return {store_, std::move(full)};
  const StoredTensor* const codes = bank.spare == 0 ? nullptr : Module(store_, full).find_codes();
  const bool has_spares =
      codes != nullptr && !codes->shape.empty() && codes->shape.front() == bank.count + bank.spare;
  return {store_, std::move(full), bank.count + (has_spares ? bank.spare : 0), expert};
}

// Transformers saves Qwen3-VL's stacks as it holds them, and not as they were published. No sizes
// make both stacks fit both ways.
bool LayerReader::is_transposed(const StoredBank& bank, std::int64_t rows, std::int64_t hidden) {
  const auto has_rows = [&](std::string_view name, std::int64_t count) {
    const StoredTensor* const codes = module_of(bank, name, 0).find_codes();
    return codes != nullptr && codes->shape.size() > 1 && codes->shape[1] == count;
  };
  return bank.names.transposed &&
         !(has_rows(bank.names.gate, rows) && has_rows(bank.names.down, hidden));
}

StoredExperts LayerReader::take_experts(const StoredBank& bank) {
  const ExpertNames& names = bank.names;
  const std::int64_t hidden =
      description_.latent_width != 0 ? description_.latent_width : description_.hidden_width;
  const bool is_joined = bank.has_gate && names.up.empty();
  const std::int64_t rows = is_joined ? 2 * bank.width : bank.width;
  const bool transposed = is_transposed(bank, rows, hidden);
  const MatrixShape in{rows, hidden, is_joined, transposed, names.has_biases};
  const MatrixShape out{hidden, bank.width, false, transposed, names.has_biases};
  StoredExperts experts{.is_stacked = names.storage == ExpertNames::Storage::kStacked,
                        .interleaved = names.interleaved};
  for (std::int64_t expert = 0; expert < bank.count + bank.spare; ++expert) {
    for (const std::string_view name : {names.gate, names.up, names.down}) {
      if (name.empty()) continue;
      const Module module = module_of(bank, name, expert);
      const bool is_spare = expert >= bank.count;
      if (is_spare && (module.is_stacked() || module.find_codes() == nullptr)) continue;
      Matrix matrix = take_matrix(module, description_.quantisation, name == names.down ? out : in);
      if (is_spare) continue;
      (name == names.down ? experts.down : experts.gate_up).push_back(std::move(matrix));
    }
  }
  return experts;
}

Tensor LayerReader::read_router(std::optional<Device> device) {
  const std::int64_t count = description_.routing.num_experts;
  if (layout_.router_gain.empty()) return read_linear(layout_.router, count, device).value();

  const std::int64_t hidden = description_.hidden_width;
  const std::optional<Device> host = device ? std::optional(Device::cpu()) : std::nullopt;
  const Tensor router = read_linear(layout_.router, count, host).value();
  const Tensor gain = read_floats(layout_.router_gain, {hidden}, host).value();
  if (!device) return Tensor::view(nullptr, DType::kF32, router.shape);
  const std::vector<double> values = reference::read_values(router).values;
  const std::vector<double> gains = reference::read_values(gain).values;
  const Tensor weights = Tensor::empty(DType::kF32, router.shape);
  const float root = std::sqrt(static_cast<float>(hidden));
  for (std::size_t i = 0; i < values.size(); ++i) {
    static_cast<float*>(weights.data)[i] =
        static_cast<float>(values[i]) * (static_cast<float>(gains[i % hidden]) / root);
  }
  return weights.to(*device);
}

Tensor LayerReader::read_selection_bias(std::optional<Device> device) {
  const std::int64_t count = description_.routing.num_experts;
  Stack stack{DType::kF32, {count}, {take(layout_.selection_bias, {count})}};
  if (!layout_.image_bias.empty() && store_.contains(full_name(layout_, layout_.image_bias))) {
    stack.shape = {2, count};
    stack.parts.push_back(take(layout_.image_bias, {count}));
  }
  for (const StoredTensor& part : stack.parts) part.dtype(kFloatTypes);
  return stack.load(device);
}

void LayerReader::leave_what_is_not_the_layers() {
  const LatentNames& latent = layout_.latent;
  for (const std::string_view module : {latent.down, latent.norm, latent.up, latent.shared}) {
    if (!module.empty()) store_.leave(full_name(layout_, module) + ".");
  }
  // A layer with a table ranks only image tokens. It refuses `bias_rows`, which would mark them.
  if (!layout_.table.empty() && !layout_.image_bias.empty() &&
      store_.contains(full_name(layout_, layout_.image_bias))) {
    for (const std::string_view name : {whole_layout_.selection_bias, layout_.image_bias}) {
      if (!store_.contains(full_name(layout_, name))) continue;
      read_floats(name, {description_.routing.num_experts}, std::nullopt);
    }
  }
  // llm-compressor's list of the experts that it has replaced by constants.
  const std::string novices = full_name(layout_, "experts.novices");
  if (store_.contains(novices) && store_.look_at(novices).bytes == 0) store_.take(novices);
}

LayerSpec LayerReader::read(std::optional<Device> device, Rank rank) {
  const Routing& routing = description_.routing;
  const int identities = description_.identity_experts;
  const int count = routing.num_experts - identities;
  const bool has_gate = description_.activation.has_gate();
  LayerSpec spec{.router_weight = read_router(device),
                 .routing = routing,
                 .logit_bias = read_floats(layout_.logit_bias, {routing.num_experts}, device),
                 .shared_gate = read_linear(layout_.shared_gate, 1, device),
                 .expert_scale = read_floats(layout_.expert_scale, {routing.num_experts}, device)};
  if (!routed_) {
    routed_ =
        take_experts({layout_.experts, has_gate, count, description_.expert_width, identities});
  }
  spec.experts = load_experts(*routed_, experts_of(rank, count), device);
  spec.experts.activation = description_.activation;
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
    if (!shared_) shared_ = take_experts({layout_.shared, has_gate, 1, description_.shared_width});
    spec.shared = load_experts(*shared_, {0, 1}, device);
    spec.shared->activation = description_.shared_activation;
  }
  leave_what_is_not_the_layers();
  return spec;
}

}  // namespace moefuse::checkpoint
