// Specs for Python, under the names of its classes' fields.
#pragma once

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <vector>

#include "core/fields.h"
#include "core/parts.h"
#include "ffi/dlpack.h"

namespace moefuse::python {

// A tensor is appended to `tensors`, and stands as {"tensor": its number}.
template <typename Field>
nlohmann::json fields_of(const Field& field, std::vector<Tensor>* tensors = nullptr) {
  using nlohmann::json;
  if constexpr (requires { field.has_value(); }) {
    return field ? fields_of(*field, tensors) : json();
  } else if constexpr (std::is_same_v<Field, Tensor>) {
    tensors->push_back(field);
    return {{"tensor", tensors->size() - 1}};
  } else if constexpr (std::is_class_v<Field>) {
    json all;
    visit_fields(field, [&](std::string_view name, const auto& part) {
      all[std::string(name)] = fields_of(part, tensors);
    });
    if constexpr (std::is_same_v<Field, ExpertsSpec>) {
      const Format& format = stored_projections(field)[0].format();
      all["format"] = nullptr;
      if (needs_name(format)) all["format"] = format.name;
    }
    return all;
  } else if constexpr (std::is_enum_v<Field>) {
    return to_string(field);
  } else if constexpr (std::is_same_v<Field, float>) {
    // The shortest digits give Python 1.702, and not the float nearest to it.
    return json::parse(fmt::format("{}", field)).template get<double>();
  } else {
    return field;
  }
}

}  // namespace moefuse::python
