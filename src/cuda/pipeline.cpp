#include "cuda/pipeline.h"

#include "cuda/arguments.h"
#include "cuda/programs.h"
#include "cuda/workspace.h"

namespace moefuse::cuda {
namespace {

LaunchShape shape_of(int blocks, int warps) {
  return {static_cast<unsigned>(blocks), static_cast<unsigned>(warps * kWarpSize)};
}

}  // namespace

LaunchShape warp_per_token(int tokens) {
  return shape_of(ceil_div(tokens, kRoutingWarps), kRoutingWarps);
}

std::vector<Program> PipelineConfig::programs() const {
  return {prepare_program(input), routing_program(routing), experts_program(routing, experts)};
}

Pipeline::Pipeline(int device, const PipelineConfig& config)
    : config_(config),
      chunk_tokens_(max_chunk_tokens(config.routing, config.experts)),
      multiprocessors_(device_info(device).multiprocessors) {
  const std::vector<Binary> binaries = compile(config.programs());
  const std::vector<char>& prepare = binaries[0].cubin;
  const std::vector<char>& routing = binaries[1].cubin;
  prepare_small_ = Kernel(device, prepare, "moefuse_prepare_small");
  prepare_medium_ = Kernel(device, prepare, "moefuse_prepare_medium");
  prepare_large_ = Kernel(device, prepare, "moefuse_prepare_large", kLargeLogitsSharedBytes);
  route_ = Kernel(device, routing, "moefuse_route");
  dispatch_ = Kernel(device, routing, "moefuse_dispatch");
  experts_ = Kernel(device, binaries[2].cubin, "moefuse_experts", kExpertsSharedBytes);
}

int Pipeline::logits_blocks(const LogitsTiling& tiling, int tokens) const {
  return ceil_div(tokens, tiling.tokens) * ceil_div(config_.input.num_logits, tiling.experts);
}

// Smaller tiles finish sooner while they all run at once, and move more bytes after that.
void Pipeline::prepare(const Tensor& x, const Tensor& router_weight, const Matrix& logit_bias,
                       const Workspace& workspace, Stream stream) const {
  const InputConfig& input = config_.input;
  const int tokens = static_cast<int>(x.shape[0]);
  PrepareParams params = {.x = matrix_of(x),
                          .router_weight = matrix_of(router_weight),
                          .logit_bias = logit_bias,
                          .workspace = workspace,
                          .tokens = tokens,
                          .logits_blocks = 0};

  const bool suits_large =
      input.aligned && input.x == Element::kBF16 && input.router_weight == Element::kBF16;
  if (suits_large && logits_blocks(kMediumLogits, tokens) > 2 * multiprocessors_) {
    const LargePrepareParams large = {box_map(x), box_map(router_weight), params};
    prepare_large_.launch(shape_of(logits_blocks(kLargeLogits, tokens), kLargeLogits.warps), &large,
                          stream);
    return;
  }

  const bool is_small = logits_blocks(kSmallLogits, tokens) <= multiprocessors_;
  const LogitsTiling& tiling = is_small ? kSmallLogits : kMediumLogits;
  params.logits_blocks = logits_blocks(tiling, tokens);
  const int quantize_blocks =
      ceil_div(tokens * ceil_div(input.hidden, kBlock), tiling.warps * kGroupsPerWarp);
  (is_small ? prepare_small_ : prepare_medium_)
      .launch(shape_of(params.logits_blocks + quantize_blocks, tiling.warps), &params, stream);
}

void Pipeline::route(const RouteParams& params, Stream stream) const {
  route_.launch(warp_per_token(params.tokens), &params, stream);
}

void Pipeline::run_experts(const ExpertsParams& params, Stream stream) const {
  if (params.tokens > kMaxSelfRoutedTokens) {
    const DispatchParams dispatch = {params.source, params.workspace, params.tokens};
    dispatch_.launch(warp_per_token(params.tokens), &dispatch, stream);
  }
  experts_.launch(shape_of(multiprocessors_, kExpertsThreads / kWarpSize), &params, stream);
}

}  // namespace moefuse::cuda
