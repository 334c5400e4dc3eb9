// Layers with random weights in the formats of safetensors files, which ggml does not have.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "ggml_layer.h"

namespace moefuse::bench {

// By name, with BF16 first. They have twice as many experts as one token reads.
std::vector<std::pair<std::string, LayerSpec>> scaled_layers(const Shape& shape);

}  // namespace moefuse::bench
