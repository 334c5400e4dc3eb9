#include "census.h"

#include <fmt/core.h>
#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "claims.h"
#include "describe.h"

namespace moefuse::llama {
namespace {

// "blk.7" for a product with "blk.7.ffn_up_exps.weight", or with a GPU's copy of that. Empty for
// any other tensor.
std::string layer_of(const ggml_tensor& node) {
  if (node.op != GGML_OP_MUL_MAT_ID) return {};
  const std::string_view name = node.src[0]->name;
  const std::size_t start = name.find("blk.");
  if (start == std::string_view::npos) return {};
  return std::string(name.substr(start, name.find(".ffn", start) - start));
}

// A part shares the whole graph's set of tensors.
std::vector<const ggml_tensor*> all_products(const ggml_cgraph& part) {
  const ggml_hash_set& tensors = part.visited_hash_set;
  std::vector<const ggml_tensor*> products;
  for (std::size_t i = 0; i < tensors.size; ++i) {
    if (!ggml_bitset_get(tensors.used, i)) continue;
    const ggml_tensor* node = tensors.keys[i];
    if (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) products.push_back(node);
  }
  // The set's order is that of the addresses' hashes, and the line should not depend on it.
  std::ranges::sort(products, {},
                    [](const ggml_tensor* node) { return std::string_view(node->src[0]->name); });
  return products;
}

// These say nothing of later graphs: an older llama.cpp's warm-up, which sends a token to every
// expert; a batch with no outputs, whose last layer is empty; and one that is left for a GPU.
bool is_untypical(const ggml_tensor* node) {
  return node->op == GGML_OP_MUL_MAT_ID &&
         ((GGML_BACKEND_API_VERSION == 2 && node->ne[1] == node->src[0]->ne[2]) ||
          ggml_is_empty(node) || goes_to_a_gpu(*node->src[0], node->ne[2]));
}

// Looks back as far as the projection before, or the layer's input.
std::optional<std::string> unknown_op_before(const ggml_tensor& product) {
  for (const ggml_tensor* at = product.src[1];
       at->op != GGML_OP_NONE && at->op != GGML_OP_MUL_MAT_ID && !is_view(*at); at = at->src[0]) {
    if (!is_known_op(*at)) return fmt::format("the op {}", ggml_op_desc(at));
  }
  return std::nullopt;
}

bool is_in_fused_experts(const graph::Plan& plan, int node) {
  return std::ranges::any_of(plan.groups, [&](const graph::Group& group) {
    return group.find("down") && std::ranges::binary_search(group.nodes, node);
  });
}

std::string why_declined(const graph::Plan& plan) {
  const auto miss =
      std::ranges::find(plan.declined, graph::Pattern::kExperts, &graph::NearMiss::pattern);
  if (miss == plan.declined.end()) return "a chain of ops that no pattern has";
  return fmt::format("a rule of the planner ({})", miss->reason);
}

}  // namespace

std::optional<std::string> Census::count(const ggml_cgraph& part, const graph::Plan& plan) {
  if (is_done_ || (layers_.empty() && !survey(part))) return std::nullopt;
  const int num_inputs = plan.num_nodes - part.n_nodes;
  for (int i = 0; i < part.n_nodes; ++i) {
    const ggml_tensor& node = *part.nodes[i];
    if (layer_of(node).empty()) continue;
    awaited_.erase(node.src[0]->name);
    if (!is_in_fused_experts(plan, num_inputs + i)) note_obstacle(node, why_declined(plan));
  }
  is_done_ = awaited_.empty();
  return is_done_ ? std::optional(summary()) : std::nullopt;
}

// Finds the layers, and what can be told without a plan. False if the graph will not do.
bool Census::survey(const ggml_cgraph& part) {
  const std::vector<const ggml_tensor*> products = all_products(part);
  if (std::ranges::any_of(products, is_untypical)) return false;
  for (const ggml_tensor* product : products) {
    const ggml_tensor& weights = *product->src[0];
    const bool is_held = is_our_weight(weights);
    if (layer_of(*product).empty()) {
      holds_forced_weights_ |= is_held && !is_router(weights);
      continue;
    }
    layers_.try_emplace(layer_of(*product));
    holds_experts_ |= is_held;
    if (is_in_our_memory(*product)) awaited_.insert(weights.name);
    if (std::string_view(weights.name).find(".lora_") != std::string_view::npos) {
      note_obstacle(*product, "a LoRA");
    } else if (auto reason = why_not_experts(weights)) {
      holds_forced_weights_ |= is_held;
      note_obstacle(*product, *std::move(reason));
    }
  }
  // A layer keeps its first obstacle, and these may be mere consequences of those above.
  for (const ggml_tensor* product : products) {
    if (layer_of(*product).empty()) continue;
    if (auto op = unknown_op_before(*product)) note_obstacle(*product, *std::move(op));
    const ggml_backend_buffer_t home = product->src[0]->buffer;
    if (!is_in_our_memory(*product) && home != nullptr) {
      note_obstacle(*product, fmt::format("weights in {}", ggml_backend_buffer_name(home)));
    }
  }
  return !layers_.empty();
}

void Census::note_obstacle(const ggml_tensor& product, std::string obstacle) {
  std::string& first = layers_[layer_of(product)];
  if (first.empty()) first = std::move(obstacle);
}

std::string Census::summary() const {
  std::map<std::string, int> kept_out;
  for (const auto& [layer, obstacle] : layers_) ++kept_out[obstacle];
  const int running = kept_out[""];
  kept_out.erase("");
  std::string line = fmt::format("runs {} of {} MoE layers", running, layers_.size());
  for (const auto& [obstacle, count] : kept_out) {
    line += fmt::format("; {} kept out by {}", count, obstacle);
  }
  if (holds_forced_weights_) {
    line +=
        ". Drop the flag `-ot ...=moefuse`: it forces weights on the plug-in that it cannot "
        "run, and ggml cannot repack them";
    if (running > 0)
      line += ". With `-ot exps=CPU` in its place, the plug-in takes what it can run";
  } else if (running == 0 && holds_experts_) {
    line +=
        ". Drop GGML_BACKEND_PATH and any `-ot ...=moefuse`, so that ggml can repack the experts";
  }
  return line;
}

}  // namespace moefuse::llama
