#include "cuda/backend.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <utility>

#include "core/fail.h"
#include "cuda/arguments.h"
#include "cuda/memo.h"
#include "cuda/pipeline.h"
#include "cuda/programs.h"
#include "cuda/scratch.h"
#include "cuda/workspace.h"

namespace moefuse::cuda {
namespace {

// A spec without a router weight stands for `Experts` alone.
bool has_router(const LayerSpec& spec) { return spec.router_weight.rank() > 0; }

PipelineConfig pipeline_config(const LayerSpec& spec, DType x, int top_k, bool x_is_aligned) {
  const int num_experts = spec.experts.num_experts();
  return {.input = {.hidden = spec.experts.hidden_width(),
                    .num_logits = has_router(spec) ? num_experts : 0,
                    .x = element_of(x),
                    .router_weight = element_of(spec.router_weight.dtype),
                    .aligned = x_is_aligned && has_aligned_rows(spec.router_weight)},
          .routing = has_router(spec) ? routing_config(spec.routing, DType::kF32,
                                                       spec.selection_bias.has_value())
                                      : given_routing_config(num_experts, top_k),
          .experts = experts_config(spec.experts, spec.shared)};
}

// Left alone, the kernel swaps the operands of every tile that is narrow enough.
void choose_orientation(ExpertsParams& params) {
  const char* const variable = std::getenv("MOEFUSE_SWAP_AB");
  const std::string_view forced = variable == nullptr ? "" : variable;
  if (!forced.empty() && forced != "0" && forced != "1") {
    fail("MOEFUSE_SWAP_AB: expected 0, 1 or nothing, got '{}'", forced);
  }
  params.tile_tokens = forced == "1" ? kMaxSwappedTokens : kTileTokens;
  params.swap_limit = forced == "0" ? 0 : kMaxSwappedTokens;
}

class Runner final : public detail::Runner {
 public:
  explicit Runner(LayerSpec spec) : spec_(std::move(spec)) {
    if (const auto reason = cuda::why_unsupported(spec_)) throw ArgumentError(*reason);
    choose_orientation(constants_);
    constants_.banks[kRoutedBank] = bank_weights(spec_.experts);
    if (spec_.shared) constants_.banks[kSharedBank] = bank_weights(*spec_.shared);
  }

  void run_experts(const Tensor& x, const Choice& choice, const Tensor& out,
                   Stream stream) const override {
    for_each_chunk(x, static_cast<int>(choice.ids.shape[1]), stream, [&](const Chunk& chunk) {
      const ChoiceSource source = {{}, nullptr, chunk.rows(choice.ids), chunk.rows(choice.weights)};
      chunk.pipeline.run_experts(experts_params(chunk, source, out), stream);
    });
  }

  void run_layer(const Tensor& x, const Tensor& out, Stream stream,
                 const Extras& extras) const override {
    if (const auto reason = why_unsupported(extras)) throw ArgumentError(*reason);
    for_each_chunk(x, spec_.routing.top_k, stream, [&](const Chunk& chunk) {
      chunk.pipeline.run_experts(experts_params(chunk, router_source(chunk), out), stream);
    });
  }

  void run_router(const Tensor& x, const Choice& choice, Stream stream,
                  const Extras& extras) const override {
    if (const auto reason = why_unsupported(extras)) throw ArgumentError(*reason);
    for_each_chunk(x, spec_.routing.top_k, stream, [&](const Chunk& chunk) {
      chunk.pipeline.route(
          {router_source(chunk), chunk.rows(choice.ids), chunk.rows(choice.weights), chunk.tokens},
          stream);
    });
  }

  void warm(DType input) const override { pipeline_for(input, spec_.routing.top_k, true); }

 private:
  struct Chunk {
    const Pipeline& pipeline;
    Workspace workspace;
    std::int64_t first_token;
    int tokens;

    Tensor slice(const Tensor& tensor) const {
      return tensor.slice(0, first_token, first_token + tokens);
    }
    Matrix rows(const Tensor& tensor) const { return matrix_of(slice(tensor)); }
  };

  int device() const { return spec_.experts.gate_up.device.index; }

  const Pipeline& pipeline_for(DType x, int top_k, bool x_is_aligned) const {
    return pipelines_.get({x, top_k, x_is_aligned}, [&] {
      return Pipeline(device(), pipeline_config(spec_, x, top_k, x_is_aligned));
    });
  }

  // Queues each chunk's first kernel, and leaves the others to `finish`.
  template <typename Finish>
  void for_each_chunk(const Tensor& x, int top_k, Stream stream, Finish finish) const {
    const Pipeline& pipeline = pipeline_for(x.dtype, top_k, has_aligned_rows(x));
    const auto tokens_from = [&](std::int64_t first) {
      return static_cast<int>(std::min<std::int64_t>(x.shape[0] - first, pipeline.chunk_tokens()));
    };
    const auto layout = [&](int tokens, void* base) {
      return lay_out_workspace(pipeline.config().routing, pipeline.config().experts, tokens, base);
    };
    const ContextScope context(device());
    const ScratchLease scratch(device(), stream, layout(tokens_from(0), nullptr).bytes);
    for (std::int64_t first = 0; first < x.shape[0]; first += pipeline.chunk_tokens()) {
      const int tokens = tokens_from(first);
      const Chunk chunk = {pipeline, layout(tokens, scratch.data()).buffers, first, tokens};
      pipeline.prepare(chunk.slice(x), spec_.router_weight, matrix_of(spec_.logit_bias),
                       chunk.workspace, stream);
      finish(chunk);
    }
  }

  ChoiceSource router_source(const Chunk& chunk) const {
    const Matrix logits = {chunk.workspace.logits, spec_.routing.num_experts, Element::kF32};
    return {logits, floats_of(spec_.selection_bias), {}, {}};
  }

  ExpertsParams experts_params(const Chunk& chunk, const ChoiceSource& source,
                               const Tensor& out) const {
    ExpertsParams params = constants_;
    params.source = source;
    params.workspace = chunk.workspace;
    params.out = chunk.rows(out);
    params.tokens = chunk.tokens;
    params.out_is_aligned = has_aligned_rows(out);
    return params;
  }

  // The fields that are the same in every call.
  ExpertsParams constants_{};
  LayerSpec spec_;
  mutable Memo<std::tuple<DType, int, bool>, Pipeline> pipelines_;
};

}  // namespace

std::unique_ptr<detail::Runner> make_runner(const ExpertsSpec& spec) {
  return make_runner(LayerSpec{.experts = spec});
}

std::unique_ptr<detail::Runner> make_runner(const LayerSpec& spec) {
  return std::make_unique<Runner>(spec);
}

std::vector<Program> programs(const LayerSpec& spec, DType input) {
  return pipeline_config(spec, input, spec.routing.top_k, true).programs();
}

}  // namespace moefuse::cuda
