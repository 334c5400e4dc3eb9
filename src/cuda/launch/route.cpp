// `route` alone, from the caller's logits.
#include <algorithm>
#include <tuple>

#include "cuda/launch/arguments.h"
#include "cuda/launch/backend.h"
#include "cuda/launch/configs.h"
#include "cuda/launch/layer_kernel.h"
#include "cuda/launch/programs.h"
#include "cuda/runtime/memo.h"

namespace moefuse::cuda {
namespace {

// Kernels count tokens in 32 bits.
constexpr std::int64_t kMaxLaunchTokens = 1 << 30;

const Kernel& route_kernel(int device, const Routing& routing, bool has_bias) {
  static Memo<std::tuple<int, Routing, bool>, Kernel> kernels;
  return kernels.get({device, routing, has_bias}, [&] {
    const Program program = route_program(routing_config(routing, Logits::kGiven, has_bias));
    return Kernel(device, compile({&program, 1})[0].cubin, "moefuse_route");
  });
}

}  // namespace

void route(const Tensor& logits, const Routing& routing,
           const std::optional<Tensor>& selection_bias, const Choice& choice, Stream stream) {
  const int device = logits.device.index;
  const Kernel& kernel = route_kernel(device, routing, selection_bias.has_value());
  const ContextScope context(device);
  for (std::int64_t begin = 0; begin < logits.shape[0]; begin += kMaxLaunchTokens) {
    const std::int64_t end = std::min(begin + kMaxLaunchTokens, logits.shape[0]);
    const auto rows = [&](const Tensor& tensor) { return matrix_of(tensor.slice(0, begin, end)); };
    RouteParams params{};
    params.source.logits = rows(logits);
    params.source.selection_bias = matrix_of(selection_bias);
    params.source.recorded_ids = rows(choice.ids);
    params.source.recorded_weights = rows(choice.weights);
    params.tokens = static_cast<int>(end - begin);
    kernel.launch(route_shape(params.tokens), &params, stream);
  }
}

}  // namespace moefuse::cuda
