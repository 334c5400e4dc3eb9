#pragma once

#include <cstddef>
#include <span>

#include "moefuse/spec.h"

namespace moefuse::cpu {

// One gate or up value lies `step` after the one before: 1, or 2 if they are interleaved.
void activate_row(const Activation& activation, const float* gates, const float* ups,
                  std::size_t step, std::span<float> hidden);

}  // namespace moefuse::cpu
