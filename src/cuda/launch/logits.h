// How the router GEMM is tiled, in a layer's kernel or alone.
#pragma once

#include "cuda/kernels/params/arguments.h"
#include "cuda/launch/configs.h"

namespace moefuse::cuda {

class LogitsPlanner {
 public:
  LogitsPlanner(int device, const Target& target, const RouterConfig& config, const Matrix& weight);
  // Chooses the tiling for `params.tokens`, and fills it in.
  void plan(LayerParams& params) const;

 private:
  TensorMapBytes map_of(const Matrix& matrix, int rows, int box_rows) const;
  LogitsMethod method_for(int tokens) const;

  // For the two methods on wgmma.
  TensorMapBytes small_weight_map_{};
  TensorMapBytes large_weight_map_{};
  RouterConfig config_;
  int device_;
  int multiprocessors_;
  bool has_wgmma_;
};

}  // namespace moefuse::cuda
