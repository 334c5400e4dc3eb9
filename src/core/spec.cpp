#include "moefuse/spec.h"

#include "core/fail.h"

namespace moefuse {

Score parse_score(std::string_view name) {
  for (const Score score : {Score::kSoftmax, Score::kSigmoid, Score::kSqrtSoftplus}) {
    if (name == to_string(score)) return score;
  }
  fail("score: expected softmax, sigmoid or sqrt_softplus, got '{}'", name);
}

std::string to_string(Score score) {
  switch (score) {
    case Score::kSoftmax:
      return "softmax";
    case Score::kSigmoid:
      return "sigmoid";
    case Score::kSqrtSoftplus:
      return "sqrt_softplus";
  }
  fail("score: expected a value of moefuse::Score, got {}", static_cast<int>(score));
}

std::string to_string(ActivationKind kind) {
  switch (kind) {
    case ActivationKind::kSwiGlu:
      return "swiglu";
    case ActivationKind::kGeGlu:
      return "geglu";
    case ActivationKind::kGeGluTanh:
      return "geglu_tanh";
    case ActivationKind::kRelu2:
      return "relu2";
    case ActivationKind::kSitu:
      return "situ";
  }
  fail("activation: expected a value of moefuse::ActivationKind, got {}", static_cast<int>(kind));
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
