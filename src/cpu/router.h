#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "cpu/rows.h"
#include "moefuse/spec.h"

namespace moefuse::cpu {

// One of a token's k experts.
struct Slot {
  static constexpr std::int32_t kSkipped = -1;

  std::int32_t expert = kSkipped;
  float weight = 0;
};

void compute_logits(const LayerSpec& spec, const Rows& x, const Rows& logits);

// Fills one token's `top_k` slots, best first.
void choose(std::span<const float> logits, const Routing& routing,
            const std::optional<Tensor>& selection_bias, std::span<Slot> slots);

}  // namespace moefuse::cpu
