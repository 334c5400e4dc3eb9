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

}  // namespace moefuse::math
