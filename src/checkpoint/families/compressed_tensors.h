// The quantization_config that the compressed-tensors library writes, which is `options` here.
#pragma once

#include "checkpoint/families/quantisation.h"

namespace moefuse::checkpoint {

Quantisation read_compressed_tensors(const Config& options);

// Refuses what it does to a model beside quantising: transforms of activations, and sparsity.
void require_plain_modules(const Config& options, const Description& description);

}  // namespace moefuse::checkpoint
