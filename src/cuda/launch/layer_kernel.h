// A layer's kernel for one kind of call, and the rules by which it is launched.
#pragma once

#include "cuda/launch/logits.h"
#include "cuda/launch/target.h"
#include "cuda/runtime/device.h"

namespace moefuse::cuda {

class LayerKernel {
 public:
  // Compiles and loads.
  LayerKernel(int device, const Target& target, const KernelConfig& config,
              const Matrix& router_weight);

  const KernelConfig& config() const { return config_; }
  int chunk_tokens() const { return chunk_tokens_; }

  // Chooses the tilings, and fills them in. Needs a `ContextScope`.
  void run(LayerParams& params, Stream stream) const;

 private:
  void plan_experts(LayerParams& params) const;
  void plan_splits(LayerParams& params, int slots) const;
  void plan_first_claims(LayerParams& params, int slots) const;
  void plan_runs(LayerParams& params, int slots) const;

  LogitsPlanner logits_;
  KernelConfig config_;
  int chunk_tokens_;
  int multiprocessors_;
  bool is_hopper_;
  std::int64_t l2_bytes_;
  Kernel kernel_;
};

}  // namespace moefuse::cuda
