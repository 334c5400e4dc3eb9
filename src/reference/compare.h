// The accuracy that moefuse promises, as checks of a back end's results against the oracle.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "reference/reference.h"

namespace moefuse::reference {

// Relative L2 error. NaN in the result counts as infinite.
struct Error {
  double batch = 0;
  double worst_token = 0;
};

Error relative_error(const Values& result, const Values& expected);

// Says what is wrong with `ids`, if anything. They may differ from float64's choice, of groups or
// of experts, only where the keys are within 1e-4.
std::optional<std::string> check_choice(const Values& logits, const Routing& routing,
                                        const std::optional<Tensor>& selection_bias,
                                        const Ids& ids);

struct Verdict {
  Error against_exact;
  // With 8-bit activations only.
  std::optional<Error> against_quantised;
  // The bound that was broken, in words.
  std::optional<std::string> failure;
};

// `quantised` is the oracle's result with the 8-bit `Activations` of a back end that has
// them. The bounds over the batch apply from 64 tokens up.
Verdict judge(const Values& result, const Values& exact, const std::optional<Values>& quantised);

// What one token's experts and groups are ranked by.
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
