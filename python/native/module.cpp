// What python/moefuse calls. An operation takes its inputs, its outputs and then any extras.
#include <fmt/core.h>

#include <string>

#include "core/fail.h"
#include "core/validate.h"
#include "dlpack.h"
#include "families.h"
#include "function.h"
#include "graph.h"
#include "metal.h"
#include "moefuse/layer.h"
#include "selftest.h"
#include "specs.h"

namespace moefuse::python {
namespace {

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
    const auto read = [&](auto view, std::string_view name) -> std::optional<Tensor> {
      if (arguments.skip_none()) return std::nullopt;
      return view(arguments.tensor(name), name, source_);
    };
    Extras extras{.router_input = read(rows_of, "router_input"),
                  .token_ids = read(entries_of, "token_ids"),
                  .bias_rows = read(entries_of, "bias_rows"),
                  .replay = read(rows_of, "replay")};
    const std::optional<Tensor> ids = read(rows_of, "record.ids");
    const std::optional<Tensor> weights = read(rows_of, "record.weights");
    if (ids && weights) extras.record = {*ids, *weights};
    if (!arguments.skip_none()) extras.counts = view_of(arguments.tensor("counts"), "counts");
    return extras;
  }

 private:
  const DLTensor& source_;
  Tensor rows_;
};

TVMFFIAny check_routing(Arguments& arguments) {
  validate(read_routing(arguments));
  return kNone;
}

TVMFFIAny check_activation(Arguments& arguments) {
  validate(read_activation(arguments));
  return kNone;
}

// As JSON, whose shortest digits give Python 1.702 and not the float nearest to it.
TVMFFIAny activation_defaults(Arguments& arguments) {
  const Activation named = Activation::named(arguments.text("activation"));
  const auto number = [](std::optional<float> value) {
    return value ? fmt::format("{}", *value) : "null";
  };
  return make_text(fmt::format(R"({{"alpha": {}, "up_bias": {}, "clamp": {}, "clamp_after": {}, )"
                               R"("gate_cap": {}, "up_cap": {}}})",
                               named.alpha, named.up_bias, number(named.clamp), named.clamp_after,
                               number(named.gate_cap), number(named.up_cap)));
}

TVMFFIAny make_route(Arguments& arguments) {
  return make_function([routing = read_routing(arguments)](Arguments& call) {
    const Tokens logits(call, "logits");
    std::optional<Tensor> bias;
    if (!call.skip_none()) bias = view_of(call.tensor("selection_bias"), "selection_bias");
    route(logits.rows(), routing, bias, logits.read_choice(call), logits.stream());
    return kNone;
  });
}

TVMFFIAny make_experts(Arguments& arguments) {
  return make_function([experts = Experts(read_experts(arguments))](Arguments& call) {
    const Tokens x(call, "x");
    const Choice choice = x.read_choice(call);
    experts(x.rows(), choice, x.read_rows(call, "out"), x.stream());
    return kNone;
  });
}

// A function from a member's name to the member. Python looks each one up once.
TVMFFIAny members_of(const Layer& layer) {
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
    fail("member: expected top_k, call or route, got '{}'", member);
  });
}

TVMFFIAny make_layer(Arguments& arguments) { return members_of(Layer(read_layer(arguments))); }

TVMFFIAny load_layer(Arguments& arguments) {
  const std::string_view folder = arguments.text("folder");
  const std::optional<int> index = arguments.optional(&Arguments::integer, "layer");
  return members_of(Layer::from_pretrained(folder, index, find_device(arguments.text("device"))));
}

// The same memory under the dtype named, which has the same width.
TVMFFIAny reinterpret(Arguments& arguments) {
  TVMFFIObjectHandle source = arguments.tensor_object("tensor");
  const std::string_view dtype = arguments.text("dtype");
  const TVMFFIByteArray name{dtype.data(), dtype.size()};
  DLTensor prototype = *TVMFFITensorGetDLTensorPtr(source);
  check(TVMFFIDataTypeFromString(&name, &prototype.dtype));
  TVMFFIObjectHandle view = nullptr;
  check(TVMFFITensorCreateUnsafeView(source, &prototype, &view));
  return make_object(view);
}

TVMFFIAny wait(Arguments& arguments) {
  const Device device = view_of(arguments.tensor("x"), "x").device;
  synchronize(device, current_stream(device));
  return kNone;
}

}  // namespace
}  // namespace moefuse::python

// tvm-ffi finds a module's functions by this prefix.
#define MOEFUSE_EXPORT(name)                                                                  \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void* /*self*/, const TVMFFIAny* values, \
                                                     int32_t count, TVMFFIAny* result) {      \
    return moefuse::python::call(moefuse::python::name, values, count, result);               \
  }

MOEFUSE_EXPORT(check_routing)
MOEFUSE_EXPORT(check_activation)
MOEFUSE_EXPORT(activation_defaults)
MOEFUSE_EXPORT(make_route)
MOEFUSE_EXPORT(make_experts)
MOEFUSE_EXPORT(make_layer)
MOEFUSE_EXPORT(load_layer)
MOEFUSE_EXPORT(files_for_layer)
MOEFUSE_EXPORT(describe_block)
MOEFUSE_EXPORT(reinterpret)
MOEFUSE_EXPORT(wait)
MOEFUSE_EXPORT(make_plan)
MOEFUSE_EXPORT(fusion_counts)
MOEFUSE_EXPORT(make_activate)
MOEFUSE_EXPORT(reduce)
MOEFUSE_EXPORT(route_shader)
MOEFUSE_EXPORT(activation_shader)
MOEFUSE_EXPORT(reduce_shader)
MOEFUSE_EXPORT(route_cases)
MOEFUSE_EXPORT(judge_route)
