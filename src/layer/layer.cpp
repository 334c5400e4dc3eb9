#include "moefuse/layer.h"

#include <utility>

#include "core/argument.h"
#include "core/fail.h"
#include "cpu/workspace.h"
#include "cuda/runtime/scratch.h"
#include "layer/runner_for.h"

namespace moefuse {
namespace {

bool has_tokens(const Tensor& input) { return input.shape[0] > 0; }

void check_input_dtype(DType dtype) { Argument{"dtype", {.dtype = dtype}}.has_dtype(kFloatTypes); }

void check_top_k(int top_k) {
  if (top_k < 1 || top_k > kMaxTopK) fail("top_k: expected 1 to {}, got {}", kMaxTopK, top_k);
}

void check_tokens(std::int64_t tokens) {
  if (tokens < 0) fail("tokens: expected a number from 0 up, got {}", tokens);
}

}  // namespace

void release_scratch() {
  cpu::release_workspaces();
  cuda::release_scratch();
}

void route(const Tensor& logits, const Routing& routing,
           const std::optional<Tensor>& selection_bias, const Choice& choice, Stream stream) {
  validate_route_call(logits, routing, selection_bias, choice);
  if (!has_tokens(logits)) return;
  if (logits.device.kind == DeviceKind::kCpu) {
    cpu::route(logits, routing, selection_bias, choice);
  } else {
    cuda::route(logits, routing, selection_bias, choice, stream);
  }
}

Experts::Experts(ExpertsSpec spec) : spec_(std::move(spec)), runner_(runner_for(spec_, device())) {}

void Experts::operator()(const Tensor& x, const Choice& choice, const Tensor& out, Stream stream,
                         const Extras& extras) const {
  validate_experts_call(spec_, x, choice, out, extras);
  if (has_tokens(x)) runner_->run_experts(x, choice, out, stream, extras);
}

void Experts::warm(int top_k, DType dtype) const {
  check_top_k(top_k);
  check_input_dtype(dtype);
  runner_->warm(dtype, top_k);
}

std::size_t Experts::scratch_bytes(std::int64_t tokens, int top_k) const {
  check_tokens(tokens);
  check_top_k(top_k);
  return runner_->scratch_bytes(tokens, top_k);
}

Layer::Layer(LayerSpec spec)
    : spec_(std::move(spec)), runner_(runner_for(spec_, device())), router_(router_for(spec_)) {}

void Layer::operator()(const Tensor& x, const Tensor& out, Stream stream,
                       const Extras& extras) const {
  validate_layer_call(spec_, x, out, extras);
  if (has_tokens(x)) runner_->run_layer(x, out, stream, extras);
}

void Layer::route(const Tensor& x, const Choice& choice, Stream stream,
                  const Extras& extras) const {
  validate_router_call(spec_, x, choice, extras);
  if (has_tokens(x)) router_->route(x, choice, stream, extras);
}

void Layer::warm(DType dtype) const {
  check_input_dtype(dtype);
  runner_->warm(dtype, spec_.routing.top_k);
  router_->warm(dtype);
}

std::size_t Layer::scratch_bytes(std::int64_t tokens) const {
  check_tokens(tokens);
  return runner_->scratch_bytes(tokens, spec_.routing.top_k);
}

}  // namespace moefuse
