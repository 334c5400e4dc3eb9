#include "support/backends.h"

#include <cstdlib>

#include "cuda/launch/backend.h"
#include "reference/compare.h"
#include "support/gpu.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

// The library reads MOEFUSE_SWAP_AB when an operation is constructed.
template <typename Operation, typename Spec>
Operation construct(const Backend& backend, const Spec& spec) {
  struct Unset {
    Unset() { unsetenv("MOEFUSE_SWAP_AB"); }
    ~Unset() { unsetenv("MOEFUSE_SWAP_AB"); }
  } const before_and_after;
  if (backend.swap_ab != nullptr) setenv("MOEFUSE_SWAP_AB", backend.swap_ab, 1);
  return Operation(spec.to(backend.device));
}

template <typename Oracle>
testing::AssertionResult judge(const Tensor& out, bool in_fp8, const Oracle& oracle) {
  std::optional<reference::Values> quantised;
  if (in_fp8) quantised = oracle(reference::Activations::kFp8);
  const reference::Verdict verdict =
      reference::judge(values_of(out), oracle(reference::Activations::kExact), quantised);
  if (verdict.failure) return testing::AssertionFailure() << *verdict.failure;
  return testing::AssertionSuccess();
}

Choice poisoned_choice(std::int64_t tokens, int top_k, Device device) {
  return {poisoned(DType::kI32, {tokens, top_k}, device),
          poisoned(DType::kF32, {tokens, top_k}, device)};
}

Choice moved(const Choice& choice, Device device) {
  return {choice.ids.to(device), choice.weights.to(device)};
}

std::vector<Backend> joined(std::vector<Backend> first, const std::vector<Backend>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

std::vector<Backend> cpu_backends() {
  return {{"cpu_f32", Device::cpu(), DType::kF32},
          {"cpu_f16", Device::cpu(), DType::kF16},
          {"cpu_bf16", Device::cpu(), DType::kBF16},
          {"cpu_fp8", Device::cpu(), DType::kF8E4M3}};
}

std::vector<Backend> gpu_backends() {
  return {{"cuda", Device::cuda()},
          {"cuda_swap0", Device::cuda(), DType::kF8E4M3, "0"},
          {"cuda_swap1", Device::cuda(), DType::kF8E4M3, "1"}};
}

std::vector<Backend> every_backend() {
  return joined(joined(cpu_backends(), gpu_backends()),
                {{"cuda_bf16", Device::cuda(), DType::kBF16}});
}

std::vector<Backend> fp8_backends() { return joined({{"cpu"}}, gpu_backends()); }
std::vector<Backend> every_device() { return {{"cpu"}, {"cuda", Device::cuda()}}; }

std::optional<std::string> Backend::why_unavailable() const {
  return is_gpu() ? why_skip_gpu(device.index) : std::nullopt;
}

Experts Backend::load(const ExpertsSpec& spec) const { return construct<Experts>(*this, spec); }

Layer Backend::load(const LayerSpec& spec) const { return construct<Layer>(*this, spec); }

Choice Backend::route(const Tensor& logits, const Routing& routing,
                      const std::optional<Tensor>& selection_bias) const {
  const Tensor input = logits.to(device);
  std::optional<Tensor> bias;
  if (selection_bias) bias = selection_bias->to(device);
  const Choice choice = poisoned_choice(logits.shape[0], routing.top_k, device);
  moefuse::route(input, routing, bias, choice);
  return moved(choice, Device::cpu());
}

testing::AssertionResult Backend::is_accurate(const Tensor& out, const ExpertsSpec& spec,
                                              const Tensor& x, const Choice& choice) const {
  return judge(out, cuda::has_fp8_activations(spec, device),
               [&](reference::Activations activations) {
                 return reference::experts(spec, values_of(x), ids_of(choice.ids),
                                           values_of(choice.weights), activations);
               });
}

testing::AssertionResult Backend::is_accurate(const Tensor& out, const LayerSpec& spec,
                                              const Tensor& x, const reference::Ids& ids) const {
  const bool in_fp8 = cuda::has_fp8_activations(spec.experts, device) ||
                      (spec.shared && cuda::has_fp8_activations(*spec.shared, device));
  return judge(out, in_fp8, [&](reference::Activations activations) {
    return reference::layer(spec, values_of(x), ids, activations);
  });
}

Tensor run(const Experts& experts, const Tensor& x, const Choice& choice) {
  const Tensor input = x.to(experts.device());
  const Choice slots = moved(choice, experts.device());
  const Tensor out = poisoned(x.dtype, x.shape, experts.device());
  experts(input, slots, out);
  return out.to(Device::cpu());
}

Tensor run(const Layer& layer, const Tensor& x) {
  const Tensor input = x.to(layer.device());
  const Tensor out = poisoned(x.dtype, x.shape, layer.device());
  layer(input, out);
  return out.to(Device::cpu());
}

Choice run_router(const Layer& layer, const Tensor& x) {
  const Tensor input = x.to(layer.device());
  const Choice choice = poisoned_choice(x.shape[0], layer.spec().routing.top_k, layer.device());
  layer.route(input, choice);
  return moved(choice, Device::cpu());
}

}  // namespace moefuse::test
