// The GPU back end's entry points. Arguments arrive validated.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/runner.h"
#include "cuda/jit/jit.h"
#include "cuda/launch/target.h"

namespace moefuse::cuda {

void route(const Tensor& logits, const Routing& routing,
           const std::optional<Tensor>& selection_bias, const Choice& choice, Stream stream);

// It reads MOEFUSE_SWAP_AB, and throws `ArgumentError` for what the GPU kernels do not implement.
std::unique_ptr<detail::Runner> make_runner(LayerParts parts, int device);
std::unique_ptr<detail::RouterRunner> make_runner(Router router, int device);

// Whether these experts get 8-bit activations there.
bool has_fp8_activations(const ExpertsSpec& experts, Device device);

// What keeps a layer off the GPU, if anything. Like `programs`, it needs shapes alone and no GPU.
std::optional<std::string> why_unsupported(const LayerParts& parts);
inline auto why_unsupported(const LayerSpec& spec) { return why_unsupported(LayerParts(spec)); }

// All that the layer compiles for inputs of dtype `input`, whatever T is.
std::vector<Program> programs(const LayerSpec& spec, DType input, const Target& target = kHopper);

}  // namespace moefuse::cuda
