// The checks that hold on every back end. Each throws `ArgumentError`. None reads tensor data, so
// they also serve specs that have shapes alone.
//
// In every tensor the elements along the last axis must be adjacent. Other axes may have any
// stride, such as that of a column slice, or a negative one. An input's may be 0. Unquantised
// experts may be transposed instead.
#pragma once

#include <optional>

#include "moefuse/layer.h"

namespace moefuse {

// Far above any model's, and low enough that sums of widths fit an int.
inline constexpr std::int64_t kMaxWidth = 1 << 20;
inline constexpr std::int64_t kWidthMultiple = 32;

// Where a value takes a byte or more, half as many start rows on 16 bytes and make whole vectors.
constexpr std::int64_t expert_width_multiple(DType code) {
  return values_per_element(code) == 1 ? kWidthMultiple / 2 : kWidthMultiple;
}

void validate(const Routing& routing);
void validate(const Activation& activation);
void validate(const ExpertsSpec& spec);
void validate(const LayerSpec& spec);
// A part of those: scales, zero points and biases. `prefix` starts the names in errors.
void validate_projections(const ExpertsSpec& spec, const std::string& prefix);
// The router and the shared expert, for a rank that holds only some of the routed ones.
void validate_beside_experts(const LayerSpec& spec);

// What a spec needs beyond that to be run: no null pointers.
void validate_has_data(const ExpertsSpec& spec);
void validate_has_data(const LayerSpec& spec);

// For one call. They allocate nothing unless they throw.
void validate_route_call(const Tensor& logits, const Routing& routing,
                         const std::optional<Tensor>& selection_bias, const Choice& choice);
void validate_experts_call(const ExpertsSpec& spec, const Tensor& x, const Choice& choice,
                           const Tensor& out, const Extras& extras = {});
void validate_layer_call(const LayerSpec& spec, const Tensor& x, const Tensor& out,
                         const Extras& extras = {});
void validate_router_call(const LayerSpec& spec, const Tensor& x, const Choice& choice,
                          const Extras& extras = {});

}  // namespace moefuse
