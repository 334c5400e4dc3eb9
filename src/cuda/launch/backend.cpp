#include "cuda/launch/backend.h"

#include <algorithm>
#include <utility>

#include "cuda/launch/call.h"
#include "cuda/launch/configs.h"
#include "cuda/launch/layer_kernel.h"
#include "cuda/launch/workspace.h"
#include "cuda/runtime/memo.h"
#include "cuda/runtime/scratch.h"

namespace moefuse::cuda {
namespace {

class Runner final : public detail::Runner {
 public:
  Runner(LayerParts parts, int device, const Target& target)
      : constants_(constant_params(parts, target)),
        parts_(std::move(parts)),
        device_(device),
        target_(target) {}

  void run_experts(const Tensor& x, const Choice& choice, const Tensor& out, Stream stream,
                   const Extras& extras) const override {
    run_experts(x, nullptr, choice, out, stream, extras);
  }

  void run_fp8_experts(const Tensor& codes, const Tensor& scales, const Choice& choice,
                       const Tensor& out, Stream stream) const override {
    run_experts(codes, &scales, choice, out, stream, {});
  }

  void run_layer(const Tensor& x, const Tensor& out, Stream stream,
                 const Extras& extras) const override {
    const Router& router = parts_.router.value();
    const LayerKernel& kernel = kernel_for(CallKind::of(x, extras, router.routing.top_k));
    const bool ids_may_repeat = extras.replay || router.expert_table || parts_.routed.expert_map;
    run(kernel, x, out, ids_may_repeat, stream, extras,
        [&](Launch& launch) { launch.add_router(router, x, extras); });
  }

  void warm(DType input, int top_k) const override { kernel_for({input, input, top_k, true}); }

  // The layout does not depend on the dtype of x.
  std::size_t scratch_bytes(std::int64_t tokens, int top_k) const override {
    const KernelConfig config = kernel_config(parts_, {DType::kBF16, DType::kBF16, top_k, true});
    const auto chunk = std::min<std::int64_t>(tokens, max_chunk_tokens(config));
    return lay_out_workspace(config, static_cast<int>(chunk), true).size.bytes;
  }

 private:
  const LayerKernel& kernel_for(CallKind call) const {
    return kernels_.get(call, [&] {
      return LayerKernel(device_, target_, kernel_config(parts_, call), constants_.router_weight);
    });
  }

  void run_experts(const Tensor& x, const Tensor* scales, const Choice& choice, const Tensor& out,
                   Stream stream, const Extras& extras) const {
    const int top_k = static_cast<int>(choice.ids.shape[1]);
    const LayerKernel& kernel = kernel_for(CallKind::of(x, {}, top_k));
    run(kernel, x, out, true, stream, extras, [&](Launch& launch) {
      if (scales != nullptr) launch.params.x_scales = launch.rows_of(*scales);
      launch.add_choice(choice, extras);
    });
  }

  // `add_choice(launch)` says where the tokens' experts come from.
  void run(const LayerKernel& kernel, const Tensor& x, const Tensor& out, bool ids_may_repeat,
           Stream stream, const Extras& extras, const auto& add_choice) const {
    const auto tokens_from = [&](std::int64_t first) {
      return static_cast<int>(std::min<std::int64_t>(x.shape[0] - first, kernel.chunk_tokens()));
    };
    const auto layout = [&](int tokens, WorkspaceBase base) {
      return lay_out_workspace(kernel.config(), tokens, ids_may_repeat, base);
    };
    const ContextScope context(device_);
    const ScratchLease scratch(device_, stream, layout(tokens_from(0), {}).size, extras.scratch);
    for (std::int64_t first = 0; first < x.shape[0]; first += kernel.chunk_tokens()) {
      Launch launch = {constants_, first, tokens_from(first)};
      launch.params.workspace =
          layout(launch.params.tokens, {scratch.counters(), scratch.data()}).buffers;
      add_choice(launch);
      launch.add_experts(x, out);
      kernel.run(launch.params, stream);
    }
  }

  LayerParams constants_;
  LayerParts parts_;
  int device_;
  Target target_;
  std::shared_ptr<void> scratch_share_ = share_scratch();
  mutable Memo<CallKind, LayerKernel> kernels_;
};

}  // namespace

std::unique_ptr<detail::Runner> make_runner(LayerParts parts, int device) {
  const Target target = target_of(device);
  return std::make_unique<Runner>(for_target(std::move(parts), target), device, target);
}

bool has_fp8_activations(const ExpertsSpec& experts, Device device) {
  return device.kind == DeviceKind::kCuda &&
         for_target(LayerParts(experts), target_of(device.index)).routed.takes_fp8_activations();
}

std::vector<Program> programs(const LayerSpec& spec, DType input, const Target& target) {
  const KernelConfig config =
      kernel_config(for_target(LayerParts(spec), target), {input, input, spec.routing.top_k, true});
  return {layer_program(config, target), route_program(config, target)};
}

}  // namespace moefuse::cuda
