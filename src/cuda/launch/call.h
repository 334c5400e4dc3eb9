// From a spec and a call's tensors to the layer kernel's configuration and arguments.
#pragma once

#include <cstdint>

#include "cuda/launch/arguments.h"
#include "cuda/launch/layer_kernel.h"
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

// A spec whose routing is empty stands for `Experts` alone.
KernelConfig kernel_config(const LayerSpec& spec, CallKind call);

// The arguments that are the same in every call. It reads MOEFUSE_SWAP_AB, and throws
// `ArgumentError` for what the kernels do not implement.
LayerParams constant_params(const LayerSpec& spec);

// Fills in the rest, for the tokens that one launch takes. `params.workspace` comes first.
struct Launch {
  LayerParams params;
  std::int64_t first_token;
  int tokens;

  // Of a tensor whose first axis counts tokens.
  Matrix rows_of(const Tensor& tensor) const;

  void add_router(const LayerSpec& spec, const Tensor& x, const Extras& extras);
  void add_choice(const Choice& choice);
  void add_skip(const Extras& extras);
  void add_record(const Choice& record);
  void add_experts(const Tensor& x, const Tensor& out);
};

}  // namespace moefuse::cuda
