// The MoE layer's parts, node for node as llama.cpp and as PyTorch spell them.
#pragma once

#include <cstdint>
#include <optional>

#include "graph/builder.h"
#include "moefuse/spec.h"

namespace moefuse::test {

enum class Style : std::uint8_t { kGgml, kTorch };

struct RouterChain {
  Style style = Style::kGgml;
  Routing routing = {};
  bool has_bias = false;
  // The score is taken of the chosen logits alone.
  bool is_late = false;
};

struct ChoiceNodes {
  int ids;
  int weights;
};

// Nodes that tests alter have names.
ChoiceNodes add_routing(Builder& graph, int logits, const RouterChain& chain);
int add_activation(Builder& graph, int gate, int up, const Activation& activation, Style style);
// `values` is [T, k, H], and `weights` has T * k elements.
int add_reduce(Builder& graph, int values, int weights, Style style);
// Separate gate and up weights are the halves of `spec.gate_up`. Without a gate, up is the first.
int add_experts(Builder& graph, int x, ChoiceNodes choice, const ExpertsSpec& spec, Style style,
                bool is_merged);
int add_layer(Builder& graph, int x, const LayerSpec& spec, Style style, bool is_merged = true);

}  // namespace moefuse::test
