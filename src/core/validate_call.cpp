#include "core/argument.h"
#include "core/fail.h"
#include "core/validate.h"

namespace moefuse {
namespace {

void check_tensor(std::string_view name, const std::optional<Tensor>& tensor, const Dims& shape,
                  std::string_view axes, std::span<const DType> dtypes, const Argument& x) {
  if (!tensor) return;
  Argument{name, *tensor}
      .has_shape(shape, axes)
      .has_dtype(dtypes)
      .is_on_device_of(x)
      .has_rows()
      .has_data();
}

void check_skip(const Extras& extras, const Argument& x) {
  check_tensor("skip", extras.skip, {x.tensor.shape[0]}, "[T]", std::array{DType::kBool}, x);
}

void check_fits_layer(const LayerSpec& spec, const Extras& extras) {
  if (spec.has_router_weight()) {
    if (extras.logits) fail("logits: expected none, as the layer has a router_weight");
  } else if (!extras.logits) {
    fail("logits: expected [T, E] of them, as the layer has no router_weight, got none");
  } else if (extras.router_input) {
    fail("router_input: expected none, as the layer has no router_weight");
  }
  if (spec.expert_table && !extras.token_ids && !extras.replay) {
    fail("token_ids: expected one for each token, as the layer has an expert_table, got none");
  }
  if (extras.token_ids && !spec.expert_table) {
    fail("token_ids: expected none, as the layer has no expert_table");
  }
  if (extras.bias_rows && !(spec.selection_bias && spec.selection_bias->rank() == 2)) {
    fail("bias_rows: expected none, as the layer has no selection_bias of shape [B, E]");
  }
}

void check_apart(const Argument& output, std::string_view name,
                 const std::optional<Tensor>& other) {
  if (other) output.is_apart_from({name, *other});
}

void check_apart_from_inputs(const Argument& output, const Extras& extras) {
  // Like `x`, the router's input is read before `out` is written.
  const bool in_place =
      output.name == "out" && extras.router_input && same_view(output.tensor, *extras.router_input);
  if (!in_place) check_apart(output, "router_input", extras.router_input);
  check_apart(output, "token_ids", extras.token_ids);
  check_apart(output, "bias_rows", extras.bias_rows);
  check_apart(output, "replay", extras.replay);
  check_apart(output, "logits", extras.logits);
  check_apart(output, "skip", extras.skip);
}

// Comes before the check of `x`, whose width would otherwise get the blame.
void require_router_input(const LayerSpec& spec, const Extras& extras) {
  if (extras.router_input || !spec.needs_router_input()) return;
  if (spec.router_width() == spec.experts.hidden_width()) {
    fail("router_input: expected one, as this layer's router does not read x, got none");
  }
  fail("router_input: expected one, as the router reads width {} and the experts {}, got none",
       spec.router_width(), spec.experts.hidden_width());
}

// `input` has a row for each token.
void check_written_choice(const Argument& ids, const Argument& weights, const Routing& routing,
                          const Argument& input) {
  ids.has_dtype(kIdTypes);
  weights.has_dtype(DType::kF32);
  for (const Argument& output : {ids, weights}) {
    output.has_shape({input.tensor.shape[0], routing.top_k}, "[T, k]")
        .is_on_device_of(input)
        .has_rows()
        .has_data()
        .is_writable()
        .is_apart_from(input);
  }
  weights.is_apart_from(ids);
}

// `outputs` are the call's own. They and `x` have been checked.
void check_extras(const LayerSpec& spec, const Argument& x, const Extras& extras,
                  std::initializer_list<Argument> outputs) {
  check_fits_layer(spec, extras);
  const std::int64_t tokens = x.tensor.shape[0];
  check_tensor("router_input", extras.router_input, {tokens, spec.router_width()},
               "[T, router width]", kFloatTypes, x);
  check_tensor("token_ids", extras.token_ids, {tokens}, "[T]", kIdTypes, x);
  check_tensor("bias_rows", extras.bias_rows, {tokens}, "[T]", kIdTypes, x);
  check_tensor("replay", extras.replay, {tokens, spec.routing.top_k}, "[T, k]", kIdTypes, x);
  check_tensor("counts", extras.counts, {spec.routing.num_experts}, "[E]", std::array{DType::kI64},
               x);
  check_tensor("logits", extras.logits, {tokens, spec.routing.num_experts}, "[T, E]", kFloatTypes,
               x);
  check_skip(extras, x);

  const auto check_output = [&](const Argument& output) {
    check_apart_from_inputs(output, extras);
    check_apart(output, "counts", extras.counts);
  };
  for (const Argument& output : outputs) check_output(output);
  if (extras.counts) {
    check_apart_from_inputs(Argument{"counts", *extras.counts}.is_apart_from(x), extras);
  }
  if (!extras.record) return;
  const Argument ids{"record.ids", extras.record->ids};
  const Argument weights{"record.weights", extras.record->weights};
  check_written_choice(ids, weights, spec.routing, x);
  check_output(ids);
  check_output(weights);
  for (const Argument& output : outputs) output.is_apart_from(ids).is_apart_from(weights);
}

void check_experts_extras(const Argument& x, const Extras& extras, const Argument& out) {
  const auto refuse = [](std::string_view name, const auto& field) {
    if (field) fail("{}: expected none for experts alone, which have no router", name);
  };
  refuse("router_input", extras.router_input);
  refuse("token_ids", extras.token_ids);
  refuse("bias_rows", extras.bias_rows);
  refuse("replay", extras.replay);
  refuse("record", extras.record);
  refuse("counts", extras.counts);
  refuse("logits", extras.logits);
  check_skip(extras, x);
  check_apart(out, "skip", extras.skip);
}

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
