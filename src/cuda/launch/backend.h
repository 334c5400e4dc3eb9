// The Hopper back end's entry points. Arguments arrive validated.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/runner.h"
#include "cuda/jit/jit.h"

namespace moefuse::cuda {

void route(const Tensor& logits, const Routing& routing,
           const std::optional<Tensor>& selection_bias, const Choice& choice, Stream stream);

// These read MOEFUSE_SWAP_AB, and throw `ArgumentError` for what the GPU kernels do not implement.
std::unique_ptr<detail::Runner> make_runner(const ExpertsSpec& spec);
std::unique_ptr<detail::Runner> make_runner(const LayerSpec& spec);

// What keeps `spec` off the GPU, if anything. Like `programs`, it needs shapes alone and no GPU.
std::optional<std::string> why_unsupported(const LayerSpec& spec);

// All that the layer compiles for inputs of dtype `input`, whatever T is.
std::vector<Program> programs(const LayerSpec& spec, DType input);

}  // namespace moefuse::cuda
