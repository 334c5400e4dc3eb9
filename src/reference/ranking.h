// What one token's experts and groups are ranked by.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "moefuse/spec.h"

namespace moefuse::reference {

struct Keys {
  std::vector<double> experts;
  // One entry, of no consequence, when there are no groups.
  std::vector<double> groups;

  std::int64_t group_of(std::int64_t expert) const {
    return expert / (std::ssize(experts) / std::ssize(groups));
  }
};

Keys keys_of(std::span<const double> logits, const Routing& routing,
             const std::optional<Tensor>& selection_bias);

// Whether `a` exceeds `b` by more than `margin`. Every number is ahead of NaN.
bool is_ahead(double a, double b, double margin = 0);

// Indices, from the largest key down. The lower index wins a tie.
std::vector<std::int64_t> best_first(std::span<const double> keys);

}  // namespace moefuse::reference
