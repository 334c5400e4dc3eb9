#pragma once

#include "moefuse/layer.h"

namespace moefuse::cli {

// The token ids and router input that the layer needs beside random hidden states, if any. Each
// token's follow from its row of `x`, so they stay with it in any batch and order. They are on
// the device of `x`.
Extras made_up_extras(const LayerSpec& spec, const Tensor& x);

}  // namespace moefuse::cli
