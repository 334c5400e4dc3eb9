#pragma once

#include "moefuse/layer.h"

namespace moefuse::detail {

// What a back end makes of one spec. Arguments arrive validated, with T > 0.
// A runner made from an `ExpertsSpec` is only ever asked for `run_experts`.
class Runner {
 public:
  virtual ~Runner() = default;

  virtual void run_experts(const Tensor& x, const Choice& choice, const Tensor& out,
                           Stream stream) const = 0;
  virtual void run_layer(const Tensor& x, const Tensor& out, Stream stream,
                         const Extras& extras) const = 0;
  virtual void run_router(const Tensor& x, const Choice& choice, Stream stream,
                          const Extras& extras) const = 0;
  virtual void warm(DType /*input*/) const {}
};

}  // namespace moefuse::detail
