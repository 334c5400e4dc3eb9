#pragma once

#include "core/parts.h"
#include "moefuse/error.h"
#include "moefuse/layer.h"

namespace moefuse::detail {

// What a back end makes of a layer's parts. Arguments arrive validated, with T > 0. Experts alone
// are never asked to run a layer, and their `out` may have another dtype than `x`.
class Runner {
 public:
  virtual ~Runner() = default;

  virtual void run_experts(const Tensor& x, const Choice& choice, const Tensor& out, Stream stream,
                           const Extras& extras) const = 0;
  virtual void run_layer(const Tensor& x, const Tensor& out, Stream stream,
                         const Extras& extras) const = 0;
  // For a back end that has FP8 activations, on tokens that are quantised already.
  virtual void run_fp8_experts(const Tensor& /*codes*/, const Tensor& /*scales*/,
                               const Choice& /*choice*/, const Tensor& /*out*/,
                               Stream /*stream*/) const {
    throw ArgumentError("x: expected unquantised tokens on this device, got FP8 ones");
  }
  virtual void warm(DType /*input*/, int /*top_k*/) const {}
  virtual std::size_t scratch_bytes(std::int64_t /*tokens*/, int /*top_k*/) const { return 0; }
};

// The same for a router alone, which gives the bits that it has inside a layer.
class RouterRunner {
 public:
  virtual ~RouterRunner() = default;

  virtual void route(const Tensor& x, const Choice& choice, Stream stream,
                     const Extras& extras) const = 0;
  // `weights` is [T], packed F32.
  virtual void gate_shared(const Tensor& x, const Tensor& weights, Stream stream) const = 0;
  virtual void warm(DType /*input*/) const {}
};

}  // namespace moefuse::detail
