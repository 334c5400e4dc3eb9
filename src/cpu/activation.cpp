// The compiler turns these loops into vector code, once for each instruction set.
#include "math/activation.h"

#include "cpu/ops.h"
#include "cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/activation.cpp"
#include <hwy/foreach_target.h>
// This must follow foreach_target.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {

HWY_FLATTEN void activate_on_target(const Activation& activation, const float* gates,
                                    const float* ups, std::size_t step, std::span<float> hidden) {
  const auto apply = [=](const auto function) {
    if (step == 1) {
      for (std::size_t i = 0; i < hidden.size(); ++i) hidden[i] = function(gates[i], ups[i]);
    } else {
      for (std::size_t i = 0; i < hidden.size(); ++i)
        hidden[i] = function(gates[2 * i], ups[2 * i]);
    }
  };
  // Only a loop whose branches are all known is vectorised, and a clamp at infinity does nothing.
  const float clamp = activation.clamp.value_or(INFINITY);
  const auto swiglu = [&]<bool kClampAfter>() {
    apply([alpha = activation.alpha, up_bias = activation.up_bias, clamp](float gate, float up) {
      return math::activate(gate, up, {alpha, up_bias, true, clamp, kClampAfter});
    });
  };
  const float gate_cap = activation.gate_cap.value_or(0.0F);
  const float up_cap = activation.up_cap.value_or(0.0F);
  switch (activation.kind) {
    case ActivationKind::kSwiGlu:
      return activation.clamp_after ? swiglu.operator()<true>() : swiglu.operator()<false>();
    case ActivationKind::kGeGlu:
      return apply([](float gate, float up) { return math::gelu(gate) * up; });
    case ActivationKind::kGeGluTanh:
      return apply([](float gate, float up) { return math::gelu_tanh(gate) * up; });
    case ActivationKind::kRelu2:
      return apply([](float /*gate*/, float up) { return math::relu_squared(up); });
    case ActivationKind::kSitu:
      return apply([&](float gate, float up) { return math::situ(gate, up, gate_cap, up_cap); });
  }
}

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moefuse::cpu {

HWY_EXPORT(activate_on_target);

void activate_row(const Activation& activation, const float* gates, const float* ups,
                  std::size_t step, std::span<float> hidden) {
  HWY_DYNAMIC_DISPATCH(activate_on_target)(activation, gates, ups, step, hidden);
}

}  // namespace moefuse::cpu
#endif
