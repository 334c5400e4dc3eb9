// What python/moefuse calls.
#include <fmt/core.h>

#include <string>

#include "calls.h"
#include "core/fail.h"
#include "core/validate.h"
#include "cuda/launch/target.h"
#include "exports.h"
#include "families.h"
#include "ffi/dlpack.h"
#include "ffi/function.h"
#include "ffi/json.h"
#include "ffi/specs.h"
#include "graph.h"
#include "metal.h"
#include "moefuse/layer.h"
#include "pytorch/scratch.h"
#include "ranks.h"
#include "selftest.h"

namespace moefuse::python {
namespace {

TVMFFIAny check_routing(Arguments& arguments) {
  validate(read_spec<Routing>(arguments));
  return kNone;
}

TVMFFIAny check_activation(Arguments& arguments) {
  validate(read_spec<Activation>(arguments));
  return kNone;
}

TVMFFIAny activation_defaults(Arguments& arguments) {
  return make_text(fields_of(Activation::named(arguments.text("activation"))).dump());
}

TVMFFIAny make_route(Arguments& arguments) {
  return make_function([routing = read_spec<Routing>(arguments)](Arguments& call) {
    const Tokens logits(call, "logits");
    std::optional<Tensor> bias;
    if (!call.skip_none()) bias = view_of(call.tensor("selection_bias"), "selection_bias");
    route(logits.rows(), routing, bias, logits.read_choice(call), logits.stream());
    return kNone;
  });
}

TVMFFIAny call_of(const Experts& experts) {
  return make_function([experts](Arguments& call) {
    const Tokens x(call, "x");
    const Choice choice = x.read_choice(call);
    const Tensor out = x.read_rows(call, "out");
    experts(x.rows(), choice, out, x.stream(), {.skip = x.read_skip(call)});
    return kNone;
  });
}

TVMFFIAny make_experts(Arguments& arguments) {
  return make_function([experts = Experts(read_spec<ExpertsSpec>(arguments))](Arguments& lookup) {
    const std::string_view member = lookup.text("member");
    if (member == "call") return call_of(experts);
    if (member != "warm") fail("member: expected call or warm, got '{}'", member);
    const int top_k = lookup.integer("top_k");
    experts.warm(top_k, read_input_dtype(lookup));
    return kNone;
  });
}

TVMFFIAny make_layer(Arguments& arguments) {
  return members_of(Layer(read_spec<LayerSpec>(arguments)));
}

TVMFFIAny load_layer(Arguments& arguments) {
  const std::string_view folder = arguments.text("folder");
  const std::optional<int> index = arguments.optional(&Arguments::integer, "layer");
  const Device device = find_device(arguments.text("device"));
  return members_of(Layer::from_pretrained(folder, index, device, read_activations(arguments)));
}

// The same memory under the dtype named, which has the same width.
TVMFFIAny reinterpret(Arguments& arguments) {
  TVMFFIObjectHandle source = arguments.tensor_object("tensor");
  DLTensor prototype = *TVMFFITensorGetDLTensorPtr(source);
  prototype.dtype = parse_dlpack_type(arguments.text("dtype"));
  TVMFFIObjectHandle view = nullptr;
  check(TVMFFITensorCreateUnsafeView(source, &prototype, &view));
  return make_object(view);
}

TVMFFIAny wait(Arguments& arguments) {
  const Device device = view_of(arguments.tensor("x"), "x").device;
  synchronize(device, current_stream(device));
  return kNone;
}

// Whether that GPU gets Hopper's kernel, which MOEFUSE_ARCH has a say in.
TVMFFIAny runs_as_hopper(Arguments& arguments) {
  return make_integer(cuda::target_of(arguments.integer("device")).is_hopper() ? 1 : 0);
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
MOEFUSE_EXPORT(range_of_experts)
MOEFUSE_EXPORT(make_shard)
MOEFUSE_EXPORT(make_expert_shard)
MOEFUSE_EXPORT(read_shard)
MOEFUSE_EXPORT(quantize_rows)
MOEFUSE_EXPORT(files_for_layer)
MOEFUSE_EXPORT(describe_block)
MOEFUSE_EXPORT(reinterpret)
MOEFUSE_EXPORT(wait)
MOEFUSE_EXPORT(runs_as_hopper)
MOEFUSE_EXPORT(unowned_view)
MOEFUSE_EXPORT(tensor_bytes)
MOEFUSE_EXPORT(tensor_from_bytes)
MOEFUSE_EXPORT(use_pytorch_scratch)
MOEFUSE_EXPORT(set_on_pytorch_stream)
MOEFUSE_EXPORT(make_plan)
MOEFUSE_EXPORT(fusion_counts)
MOEFUSE_EXPORT(make_activate)
MOEFUSE_EXPORT(reduce)
MOEFUSE_EXPORT(route_shader)
MOEFUSE_EXPORT(activation_shader)
MOEFUSE_EXPORT(reduce_shader)
MOEFUSE_EXPORT(route_cases)
MOEFUSE_EXPORT(judge_route)
MOEFUSE_EXPORT(values_of_bytes)
