#include "cuda/backend.h"

#include <algorithm>
#include <utility>

#include "cuda/call.h"
#include "cuda/memo.h"
#include "cuda/scratch.h"
#include "cuda/workspace.h"

namespace moefuse::cuda {
namespace {

// The buffer seldom moves, so one layout gives both the size and the addresses.
Workspace workspace_in(ScratchLease& scratch, const PipelineConfig& config, int tokens,
                       bool ids_are_given) {
  const auto layout_at = [&](void* base) {
    return lay_out_workspace(config.routing, config.experts, tokens, ids_are_given, base);
  };
  void* const base = scratch.data();
  const WorkspaceLayout layout = layout_at(base);
  void* const reserved = scratch.reserve(layout.bytes);
  return reserved == base ? layout.buffers : layout_at(reserved).buffers;
}

class Runner final : public detail::Runner {
 public:
  explicit Runner(LayerSpec spec) : constants_(constant_params(spec)), spec_(std::move(spec)) {}

  void run_experts(const Tensor& x, const Choice& choice, const Tensor& out,
                   Stream stream) const override {
    run_experts(x, nullptr, choice, out, stream);
  }

  void run_fp8_experts(const Tensor& codes, const Tensor& scales, const Choice& choice,
                       const Tensor& out, Stream stream) const override {
    run_experts(codes, &scales, choice, out, stream);
  }

  void run_layer(const Tensor& x, const Tensor& out, Stream stream,
                 const Extras& extras) const override {
    const Pipeline& pipeline = pipeline_for(CallKind::of(x, extras, spec_.routing.top_k));
    for_each_launch(pipeline, x, extras.replay || spec_.expert_table, stream, [&](Launch& launch) {
      launch.add_router(spec_, x, extras);
      launch.add_experts(x, out);
      pipeline.run(launch.params, stream);
    });
  }

  // The layer's own kernel makes the logits, so that they have its bits.
  void run_router(const Tensor& x, const Choice& choice, Stream stream,
                  const Extras& extras) const override {
    const Pipeline& pipeline = pipeline_for(CallKind::of(x, extras, spec_.routing.top_k));
    for_each_launch(pipeline, x, false, stream, [&](Launch& launch) {
      launch.add_router(spec_, x, extras);
      launch.add_record(choice);
      pipeline.run(launch.params, stream);
      pipeline.route({launch.params.source, launch.tokens}, stream);
    });
  }

  void run_shared_gate(const Tensor& x, const Tensor& weights, Stream stream) const override {
    const Pipeline& pipeline = pipeline_for(CallKind::of(x, {}, spec_.routing.top_k));
    for_each_launch(pipeline, x, false, stream, [&](Launch& launch) {
      launch.params.x = launch.rows_of(x);
      launch.params.gate_tokens = launch.tokens;
      launch.params.workspace.shared_weights = static_cast<float*>(launch.rows_of(weights).data);
      pipeline.run(launch.params, stream);
    });
  }

  void warm(DType input) const override { pipeline_for({input, input, spec_.routing.top_k, true}); }

 private:
  int device() const { return spec_.experts.gate_up.device.index; }

  const Pipeline& pipeline_for(CallKind call) const {
    return pipelines_.get(call, [&] {
      return Pipeline(device(), pipeline_config(spec_, call), constants_.router_weight);
    });
  }

  void run_experts(const Tensor& x, const Tensor* scales, const Choice& choice, const Tensor& out,
                   Stream stream) const {
    const int top_k = static_cast<int>(choice.ids.shape[1]);
    const Pipeline& pipeline = pipeline_for(CallKind::of(x, {}, top_k));
    for_each_launch(pipeline, x, true, stream, [&](Launch& launch) {
      if (scales != nullptr) launch.params.x_scales = launch.rows_of(*scales);
      launch.add_choice(choice);
      launch.add_experts(x, out);
      pipeline.run(launch.params, stream);
    });
  }

  template <typename Visit>
  void for_each_launch(const Pipeline& pipeline, const Tensor& x, bool ids_are_given, Stream stream,
                       Visit visit) const {
    const ContextScope context(device());
    ScratchLease scratch(device(), stream);
    for (std::int64_t first = 0; first < x.shape[0]; first += pipeline.chunk_tokens()) {
      const auto tokens = std::min<std::int64_t>(x.shape[0] - first, pipeline.chunk_tokens());
      Launch launch = {constants_, first, static_cast<int>(tokens)};
      launch.params.workspace =
          workspace_in(scratch, pipeline.config(), launch.tokens, ids_are_given);
      visit(launch);
    }
  }

  LayerParams constants_;
  LayerSpec spec_;
  mutable Memo<CallKind, Pipeline> pipelines_;
};

}  // namespace

std::unique_ptr<detail::Runner> make_runner(const ExpertsSpec& spec) {
  return make_runner(LayerSpec{.routing = {.top_k = 1}, .experts = spec});
}

std::unique_ptr<detail::Runner> make_runner(const LayerSpec& spec) {
  return std::make_unique<Runner>(spec);
}

std::vector<Program> programs(const LayerSpec& spec, DType input) {
  return pipeline_config(spec, {input, input, spec.routing.top_k, true}).programs();
}

}  // namespace moefuse::cuda
