#include "layer/ops.h"

#include <limits>

#include "core/argument.h"
#include "core/fail.h"
#include "core/validate.h"
#include "cpu/ops.h"
#include "cuda/launch/ops.h"
#include "cuda/launch/target.h"
#include "cuda/runtime/device.h"

namespace moefuse {
namespace {

void check(const Argument& argument, const Dims& shape, std::string_view axes,
           const Argument& first) {
  argument.has_shape(shape, axes)
      .has_dtype(kFloatTypes)
      .is_on_device_of(first)
      .has_rows()
      .has_data();
  for (int axis = 1; axis < shape.rank(); ++axis) {
    if (shape[axis] <= std::numeric_limits<int>::max()) continue;
    fail("{}: expected rows of under 2^31 elements, got shape {}", argument.name, to_string(shape));
  }
}

bool needs_gpu(const Tensor& out) {
  if (out.device.kind == DeviceKind::kCpu) return false;
  cuda::target_of(out.device.index);
  return true;
}

}  // namespace

void validate_activate_call(const Tensor& gate, const Tensor& up, const Activation& activation,
                            const Tensor& out) {
  validate(activation);
  if (activation.kind != ActivationKind::kSwiGlu) {
    fail("activation: expected swiglu outside the experts, got {}", to_string(activation.kind));
  }
  const Argument first{"gate", gate};
  first.has_rank(2, "[T, I]");
  for (const Argument& argument : {first, Argument{"up", up}, Argument{"out", out}}) {
    check(argument, gate.shape, "[T, I]", first);
  }
  Argument{"out", out}.is_writable();
}

void validate_reduce_call(const Tensor& values, const Tensor& weights, const Tensor& out) {
  const Argument first{"values", values};
  const Dims& shape = first.has_rank(3, "[T, k, H]").tensor.shape;
  check(first, shape, "[T, k, H]", first);
  check({"weights", weights}, {shape[0], shape[1]}, "[T, k]", first);
  check({"out", out}, {shape[0], shape[2]}, "[T, H]", first);
  Argument{"out", out}.is_writable();
}

void activate(const Tensor& gate, const Tensor& up, const Activation& activation, const Tensor& out,
              Stream stream) {
  validate_activate_call(gate, up, activation, out);
  if (out.num_elements() == 0) return;
  const math::ActivationParams params = {activation.alpha, activation.up_bias,
                                         activation.clamp.has_value(),
                                         activation.clamp.value_or(0.0F), activation.clamp_after};
  if (needs_gpu(out)) return cuda::activate(gate, up, params, out, stream);
  cpu::activate(gate, up, params, out);
}

void reduce(const Tensor& values, const Tensor& weights, const Tensor& out, Stream stream) {
  validate_reduce_call(values, weights, out);
  if (out.num_elements() == 0) return;
  if (needs_gpu(out)) return cuda::reduce(values, weights, out, stream);
  cpu::reduce(values, weights, out);
}

void gather(const Tensor& source, const Tensor& rows, const Tensor& out, Stream stream) {
  if (out.num_elements() == 0) return;
  if (needs_gpu(out)) return cuda::gather(source, rows, out, stream);
  cpu::gather(source, rows, out);
}

}  // namespace moefuse
