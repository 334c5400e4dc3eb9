// The CPU back end's entry points. Arguments arrive validated.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/runner.h"

namespace moefuse::cpu {

void route(const Tensor& logits, const Routing& routing,
           const std::optional<Tensor>& selection_bias, const Choice& choice);

std::unique_ptr<detail::Runner> make_runner(LayerParts parts);
std::unique_ptr<detail::RouterRunner> make_runner(Router router);

// The vector instruction set chosen at run time, such as "AVX2".
std::string instruction_set();

}  // namespace moefuse::cpu
