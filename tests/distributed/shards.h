#pragma once

#include "moefuse/distributed.h"

namespace moefuse::test {

inline constexpr int kSpreadHidden = 288;

// Eleven FP8 experts, which no even number of ranks divides, and a shared one.
LayerSpec plain_layer();
// BF16 experts with every option that changes what crosses between ranks.
LayerSpec unusual_layer();
// `plain_layer` with routed experts in MXFP4, which ask for FP8 activations.
LayerSpec mxfp4_layer();
// `plain_layer` with gate and up apart, a scale on the routed sum and a gate on the shared expert.
LayerSpec scaled_layer();

// Fills those rows of `x` with NaN, and returns the mask.
Tensor skip_every_third_row(const Tensor& x);

// Views of `whole`.
LayerSpec shard_of(LayerSpec whole, Rank rank);

}  // namespace moefuse::test
