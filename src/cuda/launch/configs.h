// From a layer's parts to its kernels' parameters and source. These need shapes alone, and no
// GPU.
#pragma once

#include "core/parts.h"
#include "cuda/jit/jit.h"
#include "cuda/kernels/params/config.h"
#include "cuda/launch/target.h"
#include "moefuse/layer.h"

namespace moefuse::cuda {

// What a call can change about its kernels.
struct CallKind {
  DType x;
  DType router_input;
  int top_k;
  bool aligned;

  static CallKind of(const Tensor& x, const Extras& extras, int top_k);
  bool operator==(const CallKind&) const = default;
};

struct RouterConfig {
  InputConfig input;
  RoutingConfig routing;
};

struct KernelConfig : RouterConfig {
  ExpertsConfig experts;
  // With peers, it replaces MOEFUSE_PATIENCE of sync.cuh.
  int patience = 0;
};

// Only Hopper's kernel has FP8 tokens.
LayerParts for_target(LayerParts parts, const Target& target);
RowForm row_form(const Bank& bank);
RouterConfig router_config(const Router& router, CallKind call);
// For ids and weights from the caller.
RouterConfig given_choice_config(int num_ids, CallKind call);
KernelConfig kernel_config(const LayerParts& parts, CallKind call);

Program layer_program(const KernelConfig& config, const Target& target);
Program route_program(const RouterConfig& config, const Target& target);
Program route_logits_program(const RoutingConfig& routing, DType logits, const Target& target);
// One serves every shape, dtype and activation.
Program ops_program(const Target& target);

}  // namespace moefuse::cuda
