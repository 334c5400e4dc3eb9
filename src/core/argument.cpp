#include "core/argument.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <string>

#include "core/fail.h"

namespace moefuse {
namespace {

std::string one_of(std::span<const DType> choices) {
  std::string text = to_string(choices.front());
  for (std::size_t i = 1; i < choices.size(); ++i) {
    text += (i + 1 == choices.size() ? " or " : ", ") + to_string(choices[i]);
  }
  return text;
}

}  // namespace

const Argument& Argument::has_rank(int rank, std::string_view axes) const {
  if (tensor.rank() != rank || std::ranges::any_of(tensor.shape, [](auto n) { return n < 0; })) {
    fail("{}: expected shape {}, got {}", name, axes, to_string(tensor.shape));
  }
  return *this;
}

const Argument& Argument::has_shape(const Dims& shape, std::string_view axes) const {
  if (tensor.shape != shape) {
    fail("{}: expected shape {} = {}, got {}", name, axes, to_string(shape),
         to_string(tensor.shape));
  }
  return *this;
}

const Argument& Argument::has_dtype(DType dtype) const { return has_dtype({&dtype, 1}); }

const Argument& Argument::has_dtype(std::span<const DType> choices) const {
  if (std::ranges::find(choices, tensor.dtype) == choices.end()) {
    fail("{}: expected dtype {}, got {}", name, one_of(choices), to_string(tensor.dtype));
  }
  return *this;
}

const Argument& Argument::has_dtype_of(const Argument& other) const {
  if (tensor.dtype != other.tensor.dtype) {
    fail("{}: expected dtype {}, like {}, got {}", name, to_string(other.tensor.dtype), other.name,
         to_string(tensor.dtype));
  }
  return *this;
}

const Argument& Argument::is_on_device_of(const Argument& other) const {
  if (tensor.device != other.tensor.device) {
    fail("{}: expected device {}, like {}, got {}", name, to_string(other.tensor.device),
         other.name, to_string(tensor.device));
  }
  return *this;
}

const Argument& Argument::has_rows() const {
  if (tensor.strides.rank() != tensor.rank()) {
    fail("{}: expected a stride for each axis of {}, got strides {}", name, to_string(tensor.shape),
         to_string(tensor.strides));
  }
  // Frameworks give any stride to an axis that is never stepped along.
  const int last = tensor.rank() - 1;
  if (last >= 0 && tensor.strides[last] != 1 && tensor.shape[last] > 1 &&
      tensor.num_elements() > 0) {
    fail("{}: expected stride 1 on the last axis, got strides {}; pass a contiguous copy", name,
         to_string(tensor.strides));
  }
  const auto element =
      static_cast<std::uintptr_t>(is_gguf(tensor.dtype) ? 1 : size_of(tensor.dtype));
  if ((reinterpret_cast<std::uintptr_t>(tensor.data) & (element - 1)) != 0) {
    fail("{}: expected {} data aligned to {} bytes, got address {}", name, to_string(tensor.dtype),
         element, tensor.data);
  }
  return *this;
}

const Argument& Argument::has_data() const {
  if (tensor.data == nullptr && tensor.num_elements() > 0) {
    fail("{}: expected data for shape {}, got a null pointer", name, to_string(tensor.shape));
  }
  return *this;
}

const Argument& Argument::is_writable() const {
  if (tensor.shape[0] > 1 && std::abs(tensor.strides[0]) < tensor.shape[1]) {
    fail("{}: expected rows that do not overlap, got shape {} with strides {}", name,
         to_string(tensor.shape), to_string(tensor.strides));
  }
  return *this;
}

const Argument& Argument::is_apart_from(const Argument& other) const {
  if (overlaps(tensor, other.tensor)) {
    fail("{0}: expected memory apart from {1}, got a view that overlaps {1}", name, other.name);
  }
  return *this;
}

void check_floats(const Argument& values, const Dims& shape, std::string_view axes,
                  const Argument& neighbour) {
  values.has_shape(shape, axes).has_dtype(kFloatTypes).is_on_device_of(neighbour).has_rows();
}

}  // namespace moefuse
