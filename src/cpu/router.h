#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "cpu/simd/rows.h"
#include "moefuse/spec.h"

namespace moefuse::cpu {

// One of a token's k experts.
struct Slot {
  static constexpr std::int32_t kSkipped = -1;

  std::int32_t expert = kSkipped;
  float weight = 0;
};

// logits = x @ matrix.T + logit_bias
void compute_logits(const Tensor& matrix, const std::optional<Tensor>& logit_bias, const Rows& x,
                    const Rows& logits);

// Fills one token's `top_k` slots, best first. `selection_bias` may be null.
void choose(std::span<const float> logits, const Routing& routing, const float* selection_bias,
            std::span<Slot> slots);

// Gives slots whose experts are settled the weights that `choose` would. Skipped ones get 0.
void weigh(std::span<const float> logits, const Routing& routing, std::span<Slot> slots);

}  // namespace moefuse::cpu
