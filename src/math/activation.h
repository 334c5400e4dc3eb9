#pragma once

#include "math/portable.h"

namespace moefuse::math {

// `moefuse::Activation` as plain data. GPU kernels get it as a constant, so the branches fold.
struct ActivationParams {
  float alpha;
  float up_bias;
  bool has_clamp;
  float clamp;
  bool clamp_after;
#ifndef __METAL_VERSION__
  constexpr bool operator==(const ActivationParams&) const = default;
#endif
};

// These comparisons let NaN through, as PyTorch's clamp does.
MOEFUSE_INLINE float at_most(float x, float bound) { return x > bound ? bound : x; }
MOEFUSE_INLINE float at_least(float x, float bound) { return x < bound ? bound : x; }

MOEFUSE_INLINE float activate(float gate, float up, ActivationParams params) {
  if (params.has_clamp) up = at_least(at_most(up, params.clamp), -params.clamp);
  if (params.has_clamp && !params.clamp_after) gate = at_most(gate, params.clamp);
  float swish = gate * quick_sigmoid(params.alpha * gate);
  if (params.has_clamp && params.clamp_after) swish = at_most(swish, params.clamp);
  return swish * (params.up_bias == 0.0F ? up : up + params.up_bias);
}

// Metal has no erfc, and its kernel is for `activate` alone.
#ifndef __METAL_VERSION__

// erfc keeps the negative tail, which 1 + erf would round away.
MOEFUSE_INLINE float gelu(float x) { return 0.5F * x * ::erfcf(-0.70710678F * x); }

// (1 + tanh(z)) / 2 is sigmoid(2z).
MOEFUSE_INLINE float gelu_tanh(float x) {
  return x * quick_sigmoid(1.59576912F * x * (1.0F + 0.044715F * x * x));
}

MOEFUSE_INLINE float relu_squared(float x) { return at_least(x, 0.0F) * at_least(x, 0.0F); }

// A cap of 0 stands for none.
MOEFUSE_INLINE float soft_cap(float x, float cap) {
  return cap == 0.0F ? x : cap * ::tanhf(x / cap);
}

MOEFUSE_INLINE float situ(float gate, float up, float gate_cap, float up_cap) {
  return soft_cap(gate, gate_cap) * quick_sigmoid(gate) * soft_cap(up, up_cap);
}

#endif

}  // namespace moefuse::math
