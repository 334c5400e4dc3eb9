// A router alone: its GEMM if it has a weight, and then the choice.
#include <algorithm>
#include <tuple>

#include "cuda/launch/backend.h"
#include "cuda/launch/call.h"
#include "cuda/launch/configs.h"
#include "cuda/launch/logits.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/memo.h"
#include "cuda/runtime/scratch.h"

namespace moefuse::cuda {
namespace {

constexpr int kMaxLaunchTokens = 1 << 30;

LaunchShape warp_for_each(int tokens) {
  return {static_cast<unsigned>(ceil_div(tokens, kRouteWarps)), kRouteWarps * kWarpSize};
}

// Kernels count tokens in 32 bits, and logits of our own take scratch memory.
void for_each_launch(const LayerParams& constants, const Tensor& x, std::int64_t most,
                     const auto& visit) {
  const ContextScope context(x.device.index);
  for (std::int64_t first = 0; first < x.shape[0]; first += most) {
    visit(Launch(constants, first, static_cast<int>(std::min(most, x.shape[0] - first))));
  }
}

struct RouterKernels {
  RouterKernels(int device, const Target& target, const Router& router, CallKind call)
      : planner(device, target, router_config(router, call), matrix_of(router.weight)) {
    const Binary binary = compile(route_program(router_config(router, call), target));
    const auto load = [&](const char* name, int shared_bytes) {
      return Kernel(device, binary.cubin, name, shared_bytes, target.is_hopper());
    };
    if (router.weight) logits = load("moefuse_logits", target.shared_bytes);
    choice = load("moefuse_route", 0);
    shared_gate = load("moefuse_gate_shared", 0);
  }

  // For the tokens of `x`. With a router weight, `own_logits` has room for those of a chunk.
  void route(const Router& router, const Tensor& x, const Choice& record, Stream stream,
             const Extras& extras, void* own_logits = nullptr) const {
    const int most = router.weight ? kMaxChunkTokens : kMaxLaunchTokens;
    for_each_launch(constant_params(router), x, most, [&](Launch&& launch) {
      LayerParams& params = launch.params;
      params.workspace.logits = static_cast<float*>(own_logits);
      launch.add_router(router, x, extras);
      launch.add_record(record);
      planner.plan(params);
      if (router.weight)
        logits.launch({static_cast<unsigned>(params.logits_tiles), kLayerThreads}, &params, stream);
      const RouteParams chosen = {params.source, params.tokens};
      choice.launch(warp_for_each(params.tokens), &chosen, stream);
    });
  }

  LogitsPlanner planner;
  Kernel logits;
  Kernel choice;
  Kernel shared_gate;
};

class RouterRunner final : public detail::RouterRunner {
 public:
  RouterRunner(Router router, int device)
      : router_(std::move(router)), device_(device), target_(target_of(device)) {}

  void route(const Tensor& x, const Choice& choice, Stream stream,
             const Extras& extras) const override {
    const RouterKernels& kernels = kernels_for(CallKind::of(x, extras, 0));
    if (!router_.weight) return kernels.route(router_, x, choice, stream, extras);
    const std::size_t logits =
        std::min<std::int64_t>(x.shape[0], kMaxChunkTokens) * router_.routing.num_experts;
    const ScratchLease scratch(device_, stream, {0, logits * sizeof(float)}, extras.scratch);
    kernels.route(router_, x, choice, stream, extras, scratch.data());
  }

  void gate_shared(const Tensor& x, const Tensor& weights, Stream stream) const override {
    const Kernel& kernel = kernels_for(CallKind::of(x, {}, 0)).shared_gate;
    for_each_launch(constant_params(router_), x, kMaxChunkTokens, [&](Launch&& launch) {
      launch.params.x = launch.rows_of(x);
      launch.params.workspace.shared_weights = static_cast<float*>(launch.rows_of(weights).data);
      kernel.launch(warp_for_each(launch.params.tokens), &launch.params, stream);
    });
  }

  void warm(DType input) const override { kernels_for({input, input, 0, true}); }

 private:
  const RouterKernels& kernels_for(CallKind call) const {
    return kernels_.get(call, [&] { return RouterKernels(device_, target_, router_, call); });
  }

  Router router_;
  int device_;
  Target target_;
  std::shared_ptr<void> scratch_share_ = share_scratch();
  mutable Memo<CallKind, RouterKernels> kernels_;
};

}  // namespace

std::unique_ptr<detail::RouterRunner> make_runner(Router router, int device) {
  return std::make_unique<RouterRunner>(std::move(router), device);
}

void route(const Tensor& logits, const Routing& routing,
           const std::optional<Tensor>& selection_bias, const Choice& choice, Stream stream) {
  static Memo<std::tuple<int, Target, Routing, DType, bool>, Kernel> kernels;
  const int device = logits.device.index;
  const Target target = target_of(device);
  const Router router({.routing = routing, .selection_bias = selection_bias});
  const auto make = [&] {
    const RoutingConfig config = {routing, Logits::kGiven, selection_bias.has_value()};
    const Binary binary = compile(route_logits_program(config, logits.dtype, target));
    return Kernel(device, binary.cubin, "moefuse_route_logits", 0, target.is_hopper());
  };
  const Kernel& kernel =
      kernels.get({device, target, routing, logits.dtype, selection_bias.has_value()}, make);
  for_each_launch(constant_params(router), logits, kMaxLaunchTokens, [&](Launch&& launch) {
    launch.add_router(router, logits, {.logits = logits});
    launch.add_record(choice);
    const RouteParams params = {launch.params.source, launch.params.tokens};
    kernel.launch(warp_for_each(params.tokens), &params, stream);
  });
}

}  // namespace moefuse::cuda
