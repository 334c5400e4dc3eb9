#include "core/argument.h"
#include "core/extras.h"
#include "core/fail.h"
#include "core/overlap.h"
#include "core/validate.h"

namespace moefuse {
namespace {

void check_hidden_states(const Argument& x, const ExpertsSpec& spec) {
  x.has_rank(2, "[T, H]").has_data();
  check_floats(x, {x.tensor.shape[0], spec.hidden_width()}, "[T, H]",
               {"the weights", spec.gate_up});
}

void check_output(const Argument& out, const Argument& x) {
  out.has_shape(x.tensor.shape, "[T, H]")
      .has_dtype_of(x)
      .is_on_device_of(x)
      .has_rows()
      .has_data()
      .is_writable();
  if (!same_view(out.tensor, x.tensor) && overlaps(out.tensor, x.tensor)) {
    fail("out: expected x itself or memory apart from it, got a view that partly overlaps x");
  }
}

}  // namespace

void validate_route_call(const Tensor& logits, const Routing& routing,
                         const std::optional<Tensor>& selection_bias, const Choice& choice) {
  validate(routing);
  const Argument input{"logits", logits};
  input.has_rank(2, "[T, E]")
      .has_shape({logits.shape[0], routing.num_experts}, "[T, E]")
      .has_dtype(kFloatTypes)
      .has_rows()
      .has_data();
  check_written_choice({"ids", choice.ids}, {"weights", choice.weights}, routing, input);
  if (selection_bias) {
    const Argument bias{"selection_bias", *selection_bias};
    bias.has_shape({routing.num_experts}, "[E]")
        .has_dtype(DType::kF32)
        .is_on_device_of(input)
        .has_rows();
    bias.has_data().is_apart_from({"ids", choice.ids}).is_apart_from({"weights", choice.weights});
  }
}

void validate_experts_call(const ExpertsSpec& spec, const Tensor& x, const Choice& choice,
                           const Tensor& out, const Extras& extras) {
  const Argument input{"x", x};
  const Argument ids{"ids", choice.ids};
  const Argument weights{"weights", choice.weights};
  const Argument output{"out", out};
  check_hidden_states(input, spec);

  // Ids may repeat, so k may exceed E.
  ids.has_rank(2, "[T, k]");
  const Dims shape{x.shape[0], choice.ids.shape[1]};
  if (shape[1] < 1 || shape[1] > kMaxTopK) {
    fail("ids: expected shape [T, k] with k from 1 to {}, got {}", kMaxTopK,
         to_string(choice.ids.shape));
  }
  ids.has_shape(shape, "[T, k]").has_dtype(kIdTypes).is_on_device_of(input).has_rows().has_data();
  check_floats(weights, shape, "[T, k]", input);
  weights.has_data();

  check_output(output, input);
  output.is_apart_from(ids).is_apart_from(weights);
  check_experts_extras(input, extras, output);
}

void validate_layer_call(const LayerSpec& spec, const Tensor& x, const Tensor& out,
                         const Extras& extras) {
  require_router_input(spec, extras);
  check_hidden_states({"x", x}, spec.experts);
  check_output({"out", out}, {"x", x});
  check_extras(spec, {"x", x}, extras, {{"out", out}});
}

void validate_router_call(const LayerSpec& spec, const Tensor& x, const Choice& choice,
                          const Extras& extras) {
  require_router_input(spec, extras);
  check_hidden_states({"x", x}, spec.experts);
  check_written_choice({"ids", choice.ids}, {"weights", choice.weights}, spec.routing, {"x", x});
  if (extras.record) fail("record: expected none for route, whose choice is the record");
  check_extras(spec, {"x", x}, extras, {{"ids", choice.ids}, {"weights", choice.weights}});
}

}  // namespace moefuse
