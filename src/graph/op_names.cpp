#include "graph/op_names.h"

#include <algorithm>
#include <array>

#include "core/fail.h"

namespace moefuse::graph {
namespace {

// In the order of `Op`.
constexpr std::array<std::string_view, 28> kNames = {
    "input",    "other",   "reshape",     "slice",  "expand",  "copy",       "fill",
    "add",      "mul",     "div",         "affine", "clamp",   "sigmoid",    "silu",
    "softplus", "sqrt",    "softmax",     "swiglu", "sum",     "top_k",      "gather",
    "scatter",  "is_zero", "masked_fill", "linear", "mat_vec", "mat_mul_id", "add_id"};
static_assert(kNames.size() == static_cast<std::size_t>(Op::kAddId) + 1);

}  // namespace

std::string_view name_of(Op op) { return kNames.at(static_cast<std::size_t>(op)); }

Op op_named(std::string_view name) {
  const auto* const found = std::ranges::find(kNames, name);
  if (found == kNames.end()) fail("op: expected one of the planner's, got '{}'", name);
  return static_cast<Op>(found - kNames.begin());
}

}  // namespace moefuse::graph
