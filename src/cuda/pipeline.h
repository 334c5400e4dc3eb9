// The kernels of one layer for one kind of input, and the rules by which they are launched.
#pragma once

#include <vector>

#include "cuda/device.h"
#include "cuda/jit.h"
#include "cuda/kernels/params.h"

namespace moefuse::cuda {

struct PipelineConfig {
  InputConfig input;
  RoutingConfig routing;
  ExpertsConfig experts;

  std::vector<Program> programs() const;
};

// The launches all need a `ContextScope`.
class Pipeline {
 public:
  // Compiles and loads.
  Pipeline(int device, const PipelineConfig& config);

  const PipelineConfig& config() const { return config_; }
  int chunk_tokens() const { return chunk_tokens_; }

  // `router_weight` has no data when there is no router.
  void prepare(const Tensor& x, const Tensor& router_weight, const Matrix& logit_bias,
               const Workspace& workspace, Stream stream) const;
  void route(const RouteParams& params, Stream stream) const;
  void run_experts(ExpertsParams params, Stream stream) const;

 private:
  struct PrepareKernel {
    Kernel kernel;
    LogitsTiling tiling = {};
  };

  int logits_blocks(const PrepareKernel& kernel, int tokens) const;
  const PrepareKernel& prepare_kernel(int tokens) const;

  PipelineConfig config_;
  int chunk_tokens_;
  int multiprocessors_;
  PrepareKernel small_mma_;
  PrepareKernel large_mma_;
  PrepareKernel small_wgmma_;
  PrepareKernel large_wgmma_;
  Kernel route_;
  Kernel experts_;
};

LaunchShape route_shape(int tokens);

}  // namespace moefuse::cuda
