// From a layer's parts and a call's tensors to the kernels' arguments.
#pragma once

#include <cstdint>

#include "cuda/launch/arguments.h"
#include "cuda/launch/target.h"
#include "moefuse/layer.h"

namespace moefuse::cuda {

// The arguments that are the same in every call. A layer's read MOEFUSE_SWAP_AB, and throw
// `ArgumentError` for what the kernels do not implement.
LayerParams constant_params(const Router& router);
LayerParams constant_params(const LayerParts& parts, const Target& target);

// Fills in the rest, for the tokens that one launch takes. `params.workspace` comes first.
struct Launch {
  Launch(const LayerParams& constants, std::int64_t first, int tokens)
      : params(constants), first_token(first) {
    params.tokens = tokens;
  }

  LayerParams params;
  std::int64_t first_token;

  // Of a tensor whose first axis counts tokens.
  Matrix rows_of(const Tensor& tensor) const;

  void add_router(const Router& router, const Tensor& x, const Extras& extras);
  void add_choice(const Choice& choice, const Extras& extras = {});
  void add_record(const Choice& record);
  void add_experts(const Tensor& x, const Tensor& out);
};

}  // namespace moefuse::cuda
