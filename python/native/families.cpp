#include "families.h"

#include <nlohmann/json.hpp>

#include "checkpoint/families/description.h"
#include "checkpoint/loader/checkpoint.h"
#include "ffi/json.h"

namespace moefuse::python {
namespace {

using nlohmann::json;

json describe(const checkpoint::LatentNames& names) {
  if (names.down.empty()) return {};
  return {{"down", names.down}, {"norm", names.norm}, {"up", names.up}, {"shared", names.shared}};
}

json describe(const checkpoint::ExpertNames& names, const Activation& activation) {
  const auto bias_of = [&](std::string_view name) {
    return names.has_biases ? std::string(name) + "_bias" : "";
  };
  return {{"activation", fields_of(activation)},
          {"gate", names.gate},
          {"up", names.up},
          {"down", names.down},
          {"gate_bias", bias_of(names.gate)},
          {"down_bias", bias_of(names.down)},
          {"transposed", names.transposed},
          {"interleaved", names.interleaved}};
}

}  // namespace

TVMFFIAny describe_block(Arguments& arguments) {
  const checkpoint::Config config("config", arguments.text("config"));
  const checkpoint::Description description =
      checkpoint::describe(config, arguments.optional(&Arguments::integer, "layer"));
  const checkpoint::Layout layout = description.parts_of(description.family.layouts.back());
  if (layout.router.starts_with(checkpoint::kBeside)) {
    config.refuse("model_type", "a family whose router and experts share a module and an input");
  }
  json experts = describe(layout.experts, description.activation);
  experts["weight_on_input"] = description.family.weight_on_input;
  experts["identity_experts"] = description.identity_experts;
  // The decoder layer adds a shared expert that lies beside the block.
  const bool has_shared =
      !layout.shared.gate.empty() && !layout.shared.gate.starts_with(checkpoint::kBeside);
  const json block = {
      {"routing", fields_of(description.routing)},
      {"experts", experts},
      {"shared", has_shared ? describe(layout.shared, description.shared_activation) : json()},
      {"router", layout.router},
      {"logit_bias", layout.logit_bias},
      {"selection_bias", layout.selection_bias},
      {"table", layout.table},
      {"shared_gate", layout.shared_gate},
      {"latent", describe(layout.latent)}};
  return make_text(block.dump());
}

TVMFFIAny files_for_layer(Arguments& arguments) {
  const std::string_view folder = arguments.text("folder");
  const std::optional<int> layer = arguments.optional(&Arguments::integer, "layer");
  return make_text(json(checkpoint::files_for_layer(folder, layer)).dump());
}

}  // namespace moefuse::python
