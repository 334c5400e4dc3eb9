// A shader is the shared arithmetic, then the spec as constants, then a kernel that reads them.
#include <fmt/core.h>

#include "core/fail.h"
#include "core/validate.h"
#include "metal/texts.h"
#include "moefuse/metal.h"

namespace moefuse::metal {
namespace {

std::string constant(std::string_view name, int value) {
  return fmt::format("constant constexpr int {} = {};\n", name, value);
}

std::string constant(std::string_view name, bool value) {
  return fmt::format("constant constexpr bool {} = {};\n", name, value);
}

// Nine digits give back any float.
std::string constant(std::string_view name, float value) {
  return fmt::format("constant constexpr float {} = {:.8e}F;\n", name, value);
}

std::string element_type(std::string_view alias, std::string_view argument, DType dtype) {
  const auto define = [&](std::string_view type) {
    return fmt::format("using {} = {};\n", alias, type);
  };
  if (dtype == DType::kF32) return define("float");
  if (dtype == DType::kF16) return define("half");
  if (dtype == DType::kBF16) return define("Bf16Bits");
  fail("{}: expected float32, float16 or bfloat16, got {}", argument, to_string(dtype));
}

std::string join(std::string_view arithmetic, std::string_view spec, std::string_view kernel) {
  return fmt::format("{}\n{}\n{}\n{}\n{}", kPortableText, arithmetic, kNumbersText, spec, kernel);
}

}  // namespace

std::string route_shader(const Routing& routing, DType logits, bool has_selection_bias) {
  validate(routing);
  return join(
      kScoresText,
      element_type("Logit", "logits", logits) + constant("kExperts", routing.num_experts) +
          constant("kTopK", routing.top_k) +
          constant("kIsSoftmax", routing.score == Score::kSoftmax) +
          constant("kIsSigmoid", routing.score == Score::kSigmoid) +
          constant("kHasBias", has_selection_bias) + constant("kNormalize", routing.normalize) +
          constant("kNormMin", routing.norm_min) + constant("kNormEps", routing.norm_eps) +
          constant("kScale", routing.scale) + constant("kGroups", routing.num_groups) +
          constant("kTopGroups", routing.top_groups) + constant("kGroupTop", routing.group_top),
      kRouteText);
}

std::string activation_shader(const Activation& activation, DType gate, DType up, DType out) {
  validate(activation);
  if (activation.kind != ActivationKind::kSwiGlu) {
    fail("activation: expected swiglu, the only kind with a Metal kernel, got {}",
         to_string(activation.kind));
  }
  return join(kActivationText,
              element_type("Gate", "gate", gate) + element_type("Up", "up", up) +
                  element_type("Out", "out", out) + constant("kAlpha", activation.alpha) +
                  constant("kUpBias", activation.up_bias) +
                  constant("kHasClamp", activation.clamp.has_value()) +
                  constant("kClamp", activation.clamp.value_or(0.0F)) +
                  constant("kClampAfter", activation.clamp_after),
              kActivateText);
}

std::string reduce_shader(DType values, DType weights, DType out) {
  return join("",
              element_type("Value", "values", values) + element_type("Weight", "weights", weights) +
                  element_type("Out", "out", out),
              kReduceText);
}

}  // namespace moefuse::metal
