#pragma once

#include "moefuse/error.h"
#include "moefuse/layer.h"

namespace moefuse::detail {

// What a back end makes of one spec. Arguments arrive validated, with T > 0.
// A runner made from an `ExpertsSpec` is only ever asked to run experts, and its `out` may have
// another dtype than `x`.
class Runner {
 public:
  virtual ~Runner() = default;

  virtual void run_experts(const Tensor& x, const Choice& choice, const Tensor& out, Stream stream,
                           const Extras& extras) const = 0;
  virtual void run_layer(const Tensor& x, const Tensor& out, Stream stream,
                         const Extras& extras) const = 0;
  virtual void run_router(const Tensor& x, const Choice& choice, Stream stream,
                          const Extras& extras) const = 0;
  // `weights` is [T], packed F32.
  virtual void run_shared_gate(const Tensor& x, const Tensor& weights, Stream stream) const = 0;
  // For a back end that has FP8 activations, on tokens that are quantised already.
  virtual void run_fp8_experts(const Tensor& /*codes*/, const Tensor& /*scales*/,
                               const Choice& /*choice*/, const Tensor& /*out*/,
                               Stream /*stream*/) const {
    throw ArgumentError("x: expected unquantised tokens on this device, got FP8 ones");
  }
  virtual void warm(DType /*input*/, int /*top_k*/) const {}
  virtual std::size_t scratch_bytes(std::int64_t /*tokens*/, int /*top_k*/) const { return 0; }
};

}  // namespace moefuse::detail
