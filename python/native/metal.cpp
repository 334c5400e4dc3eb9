#include "metal.h"

#include "core/argument.h"
#include "core/fail.h"
#include "ffi/function.h"
#include "ffi/specs.h"
#include "moefuse/metal.h"

namespace moefuse::python {
namespace {

DType read_float_type(Arguments& arguments, std::string_view name) {
  const std::string_view text = arguments.text(name);
  for (const DType dtype : kFloatTypes) {
    if (text == to_string(dtype)) return dtype;
  }
  fail("{}: expected float32, float16 or bfloat16, got {}", name, text);
}

}  // namespace

TVMFFIAny route_shader(Arguments& arguments) {
  const Routing routing = read_spec<Routing>(arguments);
  const DType logits = read_float_type(arguments, "logits");
  return make_text(metal::route_shader(routing, logits, arguments.boolean("has_selection_bias")));
}

TVMFFIAny activation_shader(Arguments& arguments) {
  const Activation activation = read_spec<Activation>(arguments);
  const DType gate = read_float_type(arguments, "gate");
  const DType up = read_float_type(arguments, "up");
  const DType out = read_float_type(arguments, "out");
  return make_text(metal::activation_shader(activation, gate, up, out));
}

TVMFFIAny reduce_shader(Arguments& arguments) {
  const DType values = read_float_type(arguments, "values");
  const DType weights = read_float_type(arguments, "weights");
  return make_text(metal::reduce_shader(values, weights, read_float_type(arguments, "out")));
}

}  // namespace moefuse::python
