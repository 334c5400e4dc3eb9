#include "moefuse/spec.h"

#include <algorithm>

#include "core/fail.h"

namespace moefuse {
namespace {

// In the order of the enumerations.
constexpr std::array kScoreNames = {"softmax", "sigmoid", "sqrt_softplus"};
constexpr std::array kActivationNames = {"swiglu", "geglu", "geglu_tanh", "relu2", "situ"};
constexpr std::array kActivationFormatNames = {"fp8"};

std::string name_in(const auto& names, auto value, std::string_view field, std::string_view type) {
  if (static_cast<std::size_t>(value) < names.size()) return names[static_cast<int>(value)];
  fail("{}: expected a value of moefuse::{}, got {}", field, type, static_cast<int>(value));
}

}  // namespace

Score parse_score(std::string_view name) {
  const auto* const found = std::ranges::find(kScoreNames, name);
  if (found != kScoreNames.end()) return static_cast<Score>(found - kScoreNames.begin());
  fail("score: expected softmax, sigmoid or sqrt_softplus, got '{}'", name);
}

std::string to_string(Score score) { return name_in(kScoreNames, score, "score", "Score"); }

std::string to_string(ActivationKind kind) {
  return name_in(kActivationNames, kind, "activation", "ActivationKind");
}

ActivationFormat parse_activation_format(std::string_view name) {
  if (name == to_string(ActivationFormat::kFp8)) return ActivationFormat::kFp8;
  fail("activations: expected fp8 or none, got '{}'", name);
}

std::string to_string(ActivationFormat format) {
  return name_in(kActivationFormatNames, format, "activations", "ActivationFormat");
}

Activation Activation::named(std::string_view name) {
  using enum ActivationKind;
  for (const ActivationKind kind : {kSwiGlu, kGeGlu, kGeGluTanh, kRelu2}) {
    if (name == to_string(kind)) return {.kind = kind};
  }
  if (name == "situ") return {.kind = kSitu, .gate_cap = 4.0F, .up_cap = 25.0F};
  if (name == "swigluoai") return {.alpha = 1.702F, .up_bias = 1.0F, .clamp = 7.0F};
  fail("activation: expected swiglu, swigluoai, geglu, geglu_tanh, relu2 or situ, got '{}'", name);
}

}  // namespace moefuse
