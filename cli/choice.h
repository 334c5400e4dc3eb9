#pragma once

#include "cli/extras.h"
#include "moefuse/layer.h"
#include "reference/reference.h"

namespace moefuse::cli {

// The experts that the back end chooses for `x`, which is on its device.
inline reference::Ids chosen_experts(const Layer& layer, const Tensor& x) {
  const Dims shape = {x.shape[0], layer.spec().routing.top_k};
  const Choice choice{.ids = Tensor::empty(DType::kI32, shape, x.device),
                      .weights = Tensor::empty(DType::kF32, shape, x.device)};
  layer.route(x, choice, {}, made_up_extras(layer.spec(), x));
  synchronize(x.device);
  return reference::read_ids(choice.ids.to(Device::cpu()));
}

}  // namespace moefuse::cli
