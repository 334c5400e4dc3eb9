#include "cuda/pipeline.h"

#include "cuda/arguments.h"
#include "cuda/programs.h"
#include "cuda/workspace.h"

namespace moefuse::cuda {
namespace {

constexpr int kPairedSlotsPerExpert = 80;

LaunchShape shape_of(int blocks, int warps) {
  return {static_cast<unsigned>(blocks), static_cast<unsigned>(warps * kWarpSize)};
}

}  // namespace

LaunchShape route_shape(int tokens) { return shape_of(ceil_div(tokens, kRouteWarps), kRouteWarps); }

std::vector<Program> PipelineConfig::programs() const {
  return {prepare_program(input), route_program(routing), experts_program(routing, experts)};
}

Pipeline::Pipeline(int device, const PipelineConfig& config)
    : config_(config),
      chunk_tokens_(max_chunk_tokens(config.routing, config.experts)),
      multiprocessors_(device_info(device).multiprocessors) {
  const std::vector<Binary> binaries = compile(config.programs());
  const auto prepare = [&](const char* name, const LogitsTiling& tiling) {
    return PrepareKernel{Kernel(device, binaries[0].cubin, name, tiling.shared_bytes), tiling};
  };
  small_mma_ = prepare("moefuse_prepare_small_mma", kSmallMmaLogits);
  large_mma_ = prepare("moefuse_prepare_large_mma", kLargeMmaLogits);
  small_wgmma_ = prepare("moefuse_prepare_small_wgmma", kSmallWgmmaLogits);
  large_wgmma_ = prepare("moefuse_prepare_large_wgmma", kLargeWgmmaLogits);
  route_ = Kernel(device, binaries[1].cubin, "moefuse_route");
  experts_ = Kernel(device, binaries[2].cubin, "moefuse_experts", kExpertsSharedBytes);
}

int Pipeline::logits_blocks(const PrepareKernel& kernel, int tokens) const {
  return ceil_div(tokens, kernel.tiling.tokens) *
         ceil_div(config_.input.num_logits, kernel.tiling.experts);
}

// Smaller tiles finish sooner while they all run at once, and move more bytes after that.
const Pipeline::PrepareKernel& Pipeline::prepare_kernel(int tokens) const {
  const InputConfig& input = config_.input;
  if (logits_blocks(small_mma_, tokens) <= multiprocessors_) return small_mma_;
  if (!input.aligned || input.x != Element::kBF16 || input.router_weight != Element::kBF16) {
    return large_mma_;
  }
  return logits_blocks(small_wgmma_, tokens) <= multiprocessors_ ? small_wgmma_ : large_wgmma_;
}

void Pipeline::prepare(const Tensor& x, const Tensor& router_weight, const Matrix& logit_bias,
                       const Workspace& workspace, Stream stream) const {
  const int tokens = static_cast<int>(x.shape[0]);
  const PrepareKernel& chosen = prepare_kernel(tokens);
  const LogitsTiling& tiling = chosen.tiling;
  const PrepareParams params = {.x = matrix_of(x),
                                .router_weight = matrix_of(router_weight),
                                .logit_bias = logit_bias,
                                .workspace = workspace,
                                .tokens = tokens,
                                .logits_blocks = logits_blocks(chosen, tokens)};
  int quantize_blocks =
      ceil_div(tokens * ceil_div(config_.input.hidden, kBlock), tiling.warps * kGroupsPerWarp);
  if (&chosen == &small_mma_ || &chosen == &large_mma_) {
    chosen.kernel.launch(shape_of(params.logits_blocks + quantize_blocks, tiling.warps), &params,
                         stream);
    return;
  }

  // These blocks are large, so quantising gets those that fit beside the GEMM's, if enough do.
  const int resident = multiprocessors_ * (kExpertsSharedBytes / tiling.shared_bytes);
  const int spare = resident - params.logits_blocks;
  quantize_blocks = spare < resident / 3 ? 0 : smaller(quantize_blocks, spare);
  const BoxedPrepareParams boxed = {box_map(x, tiling.tokens),
                                    box_map(router_weight, tiling.experts), params};
  chosen.kernel.launch(shape_of(params.logits_blocks + quantize_blocks, tiling.warps), &boxed,
                       stream);
}

void Pipeline::route(const RouteParams& params, Stream stream) const {
  route_.launch(route_shape(params.tokens), &params, stream);
}

void Pipeline::run_experts(ExpertsParams params, Stream stream) const {
  // A pair reads each weight from L2 once for both its blocks.
  const RoutingConfig& routing = config_.routing;
  params.paired = params.tokens * routing.top_k > kPairedSlotsPerExpert * routing.num_experts;
  LaunchShape shape = shape_of(multiprocessors_, kExpertsThreads / kWarpSize);
  shape.cluster_blocks = params.paired ? 2 : 1;
  shape.blocks -= shape.blocks % shape.cluster_blocks;
  experts_.launch(shape, &params, stream);
}

}  // namespace moefuse::cuda
