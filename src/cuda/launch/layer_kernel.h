// The kernels of one layer for one kind of input, and the rules by which they are launched.
#pragma once

#include <vector>

#include "cuda/jit/jit.h"
#include "cuda/kernels/params/arguments.h"
#include "cuda/runtime/device.h"

namespace moefuse::cuda {

struct KernelConfig {
  InputConfig input;
  RoutingConfig routing;
  ExpertsConfig experts;
  // With peers: see `layer_program` and `Peers::blocks`.
  int patience = 0;
  int blocks = 0;

  std::vector<Program> programs() const;
};

// The launches all need a `ContextScope`.
class LayerKernel {
 public:
  // Compiles and loads.
  LayerKernel(int device, const KernelConfig& config, const Matrix& router_weight);

  const KernelConfig& config() const { return config_; }
  int chunk_tokens() const { return chunk_tokens_; }

  // Chooses the tilings, and fills them in.
  void run(LayerParams& params, Stream stream) const;
  void route(const RouteParams& params, Stream stream) const;

 private:
  TensorMapBytes router_map(const Matrix& matrix, int rows, int box_rows) const;
  LogitsMethod logits_method(int tokens) const;
  void plan_logits(LayerParams& params) const;
  void plan_experts(LayerParams& params) const;

  // For the two methods on wgmma.
  TensorMapBytes small_weight_map_{};
  TensorMapBytes large_weight_map_{};
  KernelConfig config_;
  int device_;
  int chunk_tokens_;
  int multiprocessors_;
  std::int64_t l2_bytes_;
  Kernel layer_;
  Kernel route_;
};

LaunchShape route_shape(int tokens);

}  // namespace moefuse::cuda
