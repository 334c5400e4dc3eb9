#include "cuda/launch/backend.h"

#include <algorithm>
#include <utility>

#include "cuda/launch/call.h"
#include "cuda/launch/workspace.h"
#include "cuda/runtime/memo.h"
#include "cuda/runtime/scratch.h"

namespace moefuse::cuda {
namespace {

class Runner final : public detail::Runner {
 public:
  explicit Runner(LayerSpec spec) : constants_(constant_params(spec)), spec_(std::move(spec)) {}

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
    const LayerKernel& kernel = kernel_for(CallKind::of(x, extras, spec_.routing.top_k));
    const bool ids_may_repeat = extras.replay || spec_.expert_table || spec_.experts.expert_map;
    for_each_launch(kernel, x, ids_may_repeat, stream, extras, [&](Launch& launch) {
      launch.add_router(spec_, x, extras);
      launch.add_experts(x, out);
      kernel.run(launch.params, stream);
    });
  }

  // The layer's own kernel makes the logits, so that they have its bits.
  void run_router(const Tensor& x, const Choice& choice, Stream stream,
                  const Extras& extras) const override {
    const LayerKernel& kernel = kernel_for(CallKind::of(x, extras, spec_.routing.top_k));
    for_each_launch(kernel, x, false, stream, extras, [&](Launch& launch) {
      launch.add_router(spec_, x, extras);
      launch.add_record(choice);
      if (spec_.has_router_weight()) kernel.run(launch.params, stream);
      kernel.route({launch.params.source, launch.tokens}, stream);
    });
  }

  void run_shared_gate(const Tensor& x, const Tensor& weights, Stream stream) const override {
    const LayerKernel& kernel = kernel_for(CallKind::of(x, {}, spec_.routing.top_k));
    for_each_launch(kernel, x, false, stream, {}, [&](Launch& launch) {
      launch.params.x = launch.rows_of(x);
      launch.params.gate_tokens = launch.tokens;
      launch.params.workspace.shared_weights = static_cast<float*>(launch.rows_of(weights).data);
      kernel.run(launch.params, stream);
    });
  }

  void warm(DType input, int top_k) const override { kernel_for({input, input, top_k, true}); }

  // The layout does not depend on the dtype of x.
  std::size_t scratch_bytes(std::int64_t tokens, int top_k) const override {
    const KernelConfig config = kernel_config(spec_, {DType::kBF16, DType::kBF16, top_k, true});
    const auto chunk =
        std::min<std::int64_t>(tokens, max_chunk_tokens(config.routing, config.experts));
    return lay_out_workspace(config.routing, config.experts, static_cast<int>(chunk), true)
        .size.bytes;
  }

 private:
  int device() const { return spec_.experts.gate_up.device.index; }

  const LayerKernel& kernel_for(CallKind call) const {
    return kernels_.get(call, [&] {
      return LayerKernel(device(), kernel_config(spec_, call), constants_.router_weight);
    });
  }

  void run_experts(const Tensor& x, const Tensor* scales, const Choice& choice, const Tensor& out,
                   Stream stream, const Extras& extras) const {
    const int top_k = static_cast<int>(choice.ids.shape[1]);
    const LayerKernel& kernel = kernel_for(CallKind::of(x, {}, top_k));
    for_each_launch(kernel, x, true, stream, extras, [&](Launch& launch) {
      if (scales != nullptr) launch.params.x_scales = launch.rows_of(*scales);
      launch.add_choice(choice);
      launch.add_skip(extras);
      launch.add_experts(x, out);
      kernel.run(launch.params, stream);
    });
  }

  template <typename Visit>
  void for_each_launch(const LayerKernel& kernel, const Tensor& x, bool ids_may_repeat,
                       Stream stream, const Extras& extras, Visit visit) const {
    const auto tokens_from = [&](std::int64_t first) {
      return static_cast<int>(std::min<std::int64_t>(x.shape[0] - first, kernel.chunk_tokens()));
    };
    const auto layout = [&](int tokens, WorkspaceBase base) {
      const KernelConfig& config = kernel.config();
      return lay_out_workspace(config.routing, config.experts, tokens, ids_may_repeat, base);
    };
    const ContextScope context(device());
    const ScratchLease scratch(device(), stream, layout(tokens_from(0), {}).size, extras.scratch);
    for (std::int64_t first = 0; first < x.shape[0]; first += kernel.chunk_tokens()) {
      Launch launch = {constants_, first, tokens_from(first)};
      launch.params.workspace = layout(launch.tokens, {scratch.counters(), scratch.data()}).buffers;
      visit(launch);
    }
  }

  LayerParams constants_;
  LayerSpec spec_;
  std::shared_ptr<void> scratch_share_ = share_scratch();
  mutable Memo<CallKind, LayerKernel> kernels_;
};

}  // namespace

std::unique_ptr<detail::Runner> make_runner(const ExpertsSpec& spec) {
  return make_runner(LayerSpec{.experts = spec});
}

std::unique_ptr<detail::Runner> make_runner(const LayerSpec& spec) {
  return std::make_unique<Runner>(spec);
}

std::vector<Program> programs(const LayerSpec& spec, DType input) {
  return kernel_config(spec, {input, input, spec.routing.top_k, true}).programs();
}

}  // namespace moefuse::cuda
