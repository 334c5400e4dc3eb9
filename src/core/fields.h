// Each spec's fields by name: the one list from which specs are moved, compared and passed to and
// from Python. `visit(name, field)` may change the field, unless the spec is const.
#pragma once

#include <concepts>
#include <string>

#include "moefuse/spec.h"

namespace moefuse {

template <typename Spec, typename Plain>
concept Is = std::same_as<std::remove_const_t<Spec>, Plain>;

// A binding of all the fields does not compile if one is missing.
#define MOEFUSE_FIELDS(Spec, ...)                              \
  void visit_fields(Is<Spec> auto& spec, auto visit) {         \
    auto& [__VA_ARGS__] = spec;                                \
    detail::visit_each(visit, #__VA_ARGS__ ", ", __VA_ARGS__); \
  }

namespace detail {

// Each of `names` ends in a comma and a space.
void visit_each(auto& visit, std::string_view names, auto& first, auto&... rest) {
  const std::size_t end = names.find(',');
  visit(names.substr(0, end), first);
  if constexpr (sizeof...(rest) > 0) visit_each(visit, names.substr(end + 2), rest...);
}

}  // namespace detail

MOEFUSE_FIELDS(Routing, num_experts, top_k, score, normalize, norm_min, norm_eps, scale, num_groups,
               top_groups, group_top)
MOEFUSE_FIELDS(Activation, name, alpha, up_bias, clamp, clamp_after, gate_cap, up_cap)
MOEFUSE_FIELDS(ExpertsSpec, gate_up, down, activation, gate_up_scale, down_scale, gate_up_bias,
               down_bias, precise, interleaved, weight_on_input, identity_experts, up, up_bias,
               up_scale, expert_map, output_scale, gate_up_zero_point, up_zero_point,
               down_zero_point, gate_up_global_scale, up_global_scale, down_global_scale,
               activations)
MOEFUSE_FIELDS(LayerSpec, router_weight, routing, experts, selection_bias, logit_bias, shared,
               shared_gate, expert_scale, expert_table, router_has_own_input)

// Every field that is no spec itself, under the name that errors give it: `std::nullopt` if it is
// absent. The shared expert's names start with "shared.".
template <typename Field>
void for_each_value(Field& field, const auto& visit, const std::string& prefix = "",
                    std::string_view name = "") {
  if constexpr (requires { field.has_value(); }) {
    if (field) return for_each_value(*field, visit, prefix, name);
    visit(prefix + std::string(name), std::nullopt);
  } else if constexpr (std::is_class_v<Field> && !Is<Field, Tensor>) {
    const std::string inner = name == "shared" ? "shared." : prefix;
    visit_fields(
        field, [&](std::string_view own, auto& part) { for_each_value(part, visit, inner, own); });
  } else {
    visit(prefix + std::string(name), field);
  }
}

void for_each_tensor(auto& spec, const auto& visit) {
  for_each_value(spec, [&]<typename Value>(const std::string& name, Value& value) {
    if constexpr (Is<Value, Tensor>) {
      if (value.rank() > 0 || value.data != nullptr) visit(name, value);
    }
  });
}

}  // namespace moefuse
