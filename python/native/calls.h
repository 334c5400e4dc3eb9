// Reads a call's tensors. An operation takes its inputs, its outputs and then any extras.
#pragma once

#include "core/fail.h"
#include "exports.h"
#include "ffi/dlpack.h"
#include "ffi/function.h"
#include "ffi/specs.h"
#include "moefuse/layer.h"

namespace moefuse::python {

// A call's first tensor, which sets the leading axes and the stream.
class Tokens {
 public:
  Tokens(Arguments& arguments, std::string_view name)
      : source_(arguments.tensor(name)), rows_(rows_of(source_, name, source_)) {}

  const Tensor& rows() const { return rows_; }
  Stream stream() const { return current_stream(rows_.device); }

  Tensor read_rows(Arguments& arguments, std::string_view name) const {
    return rows_of(arguments.tensor(name), name, source_);
  }
  Choice read_choice(Arguments& arguments) const {
    return {.ids = read_rows(arguments, "ids"), .weights = read_rows(arguments, "weights")};
  }
  Extras read_extras(Arguments& arguments) const {
    if (arguments.at_end()) return {};
    const auto read = [&](auto view, std::string_view name) {
      return read_optional(arguments, view, name);
    };
    Extras extras{.router_input = read(rows_of, "router_input"),
                  .token_ids = read(entries_of, "token_ids"),
                  .bias_rows = read(entries_of, "bias_rows"),
                  .replay = read(rows_of, "replay")};
    const std::optional<Tensor> ids = read(rows_of, "record.ids");
    const std::optional<Tensor> weights = read(rows_of, "record.weights");
    if (ids && weights) extras.record = {*ids, *weights};
    if (!arguments.skip_none()) extras.counts = view_of(arguments.tensor("counts"), "counts");
    extras.logits = read(rows_of, "logits");
    extras.skip = read_skip(arguments);
    return extras;
  }
  std::optional<Tensor> read_skip(Arguments& arguments) const {
    return read_optional(arguments, entries_of, "skip");
  }

 private:
  std::optional<Tensor> read_optional(Arguments& arguments, decltype(&rows_of) view,
                                      std::string_view name) const {
    if (arguments.at_end() || arguments.skip_none()) return std::nullopt;
    return view(arguments.tensor(name), name, source_);
  }

  const DLTensor& source_;
  Tensor rows_;
};

// A function of a member's name, and then of its arguments. The members that make calls are
// functions of their own, which Python looks up once.
template <typename AnyLayer>
TVMFFIAny members_of(const AnyLayer& layer) {
  return make_function([layer](Arguments& lookup) {
    const std::string_view member = lookup.text("member");
    if (member == "top_k") return make_integer(layer.spec().routing.top_k);
    if (member == "call") {
      return make_function([layer](Arguments& call) {
        const Tokens x(call, "x");
        const Tensor out = x.read_rows(call, "out");
        layer(x.rows(), out, x.stream(), x.read_extras(call));
        return kNone;
      });
    }
    if (member == "route") {
      return make_function([layer](Arguments& call) {
        const Tokens x(call, "x");
        const Choice choice = x.read_choice(call);
        layer.route(x.rows(), choice, x.stream(), x.read_extras(call));
        return kNone;
      });
    }
    if (member == "check") {
      return make_function([layer](Arguments& /*call*/) {
        if constexpr (requires { layer.check(); }) layer.check();
        return kNone;
      });
    }
    if (member == "warm") {
      layer.warm(read_input_dtype(lookup));
      return kNone;
    }
    if (member == "arguments") return arguments_of(layer.spec());
    if (member == "tensor") return tensor_of(layer.spec(), lookup.integer("number"));
    fail("member: expected one of a layer's, got '{}'", member);
  });
}

}  // namespace moefuse::python
