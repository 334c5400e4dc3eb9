#include "moefuse/layer.h"

#include <utility>

#include "core/argument.h"
#include "layer/runner_for.h"

namespace moefuse {
namespace {

bool has_tokens(const Tensor& input) { return input.shape[0] > 0; }

}  // namespace

void route(const Tensor& logits, const Routing& routing,
           const std::optional<Tensor>& selection_bias, const Choice& choice, Stream stream) {
  validate_route_call(logits, routing, selection_bias, choice);
  if (!has_tokens(logits)) return;
  if (logits.device.kind == DeviceKind::kCpu) {
    cpu::route(logits, routing, selection_bias, choice);
  } else {
    cuda::require_available(logits.device.index);
    cuda::route(logits, routing, selection_bias, choice, stream);
  }
}

Experts::Experts(ExpertsSpec spec) : spec_(std::move(spec)), runner_(runner_for(spec_, device())) {}

void Experts::operator()(const Tensor& x, const Choice& choice, const Tensor& out,
                         Stream stream) const {
  validate_experts_call(spec_, x, choice, out);
  if (has_tokens(x)) runner_->run_experts(x, choice, out, stream);
}

Layer::Layer(LayerSpec spec) : spec_(std::move(spec)), runner_(runner_for(spec_, device())) {}

void Layer::operator()(const Tensor& x, const Tensor& out, Stream stream,
                       const Extras& extras) const {
  validate_layer_call(spec_, x, out, extras);
  if (has_tokens(x)) runner_->run_layer(x, out, stream, extras);
}

void Layer::route(const Tensor& x, const Choice& choice, Stream stream,
                  const Extras& extras) const {
  validate_router_call(spec_, x, choice, extras);
  if (has_tokens(x)) runner_->run_router(x, choice, stream, extras);
}

void Layer::warm(DType dtype) const {
  Argument{"dtype", {.dtype = dtype}}.has_dtype(kFloatTypes);
  runner_->warm(dtype);
}

}  // namespace moefuse
