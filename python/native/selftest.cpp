#include "selftest.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "ffi/dlpack.h"
#include "ffi/function.h"
#include "ffi/json.h"
#include "ffi/specs.h"
#include "reference/compare.h"
#include "reference/route_cases.h"

namespace moefuse::python {
namespace {

// JSON has no infinity or NaN, so these are one string, to be split at its spaces.
std::string json_of(const std::vector<double>& numbers) {
  return fmt::format(R"("{}")", fmt::join(numbers, " "));
}

}  // namespace

TVMFFIAny route_cases(Arguments& /*arguments*/) {
  std::vector<std::string> known;
  for (const auto& [name, routing, logits, bias, ids, weights] : reference::known_routes()) {
    known.push_back(fmt::format(
        R"({{"name": "{}", "routing": {}, "logits": {}, "bias": {}, "ids": [{}], "weights": {}}})",
        name, fields_of(routing).dump(), json_of(logits), json_of(bias), fmt::join(ids, ", "),
        json_of(weights)));
  }
  std::vector<std::string> random;
  for (const auto& [name, routing, dtype, has_bias] : reference::random_routes()) {
    random.push_back(
        fmt::format(R"({{"name": "{}", "routing": {}, "dtype": "{}", "has_bias": {}}})", name,
                    fields_of(routing).dump(), to_string(dtype), has_bias));
  }
  return make_text(fmt::format(R"({{"known": [{}], "random": [{}]}})", fmt::join(known, ", "),
                               fmt::join(random, ", ")));
}

TVMFFIAny values_of_bytes(Arguments& arguments) {
  const std::string_view name = arguments.text("format");
  const Format& format = format_named(name, arguments.text("dtype"), "codes");
  std::array<std::uint8_t, 256> bytes;
  std::iota(bytes.begin(), bytes.end(), 0);
  return make_text(
      json_of(reference::read_values(Tensor::view(&bytes, format.code, {256})).values));
}

TVMFFIAny judge_route(Arguments& arguments) {
  const auto read = [&](std::string_view name) { return view_of(arguments.tensor(name), name); };
  const Routing routing = read_spec<Routing>(arguments);
  const reference::Values logits = reference::read_values(read("logits"));
  std::optional<Tensor> bias;
  if (!arguments.skip_none()) bias = read("selection_bias");
  const reference::Ids ids = reference::read_ids(read("ids"));
  if (const auto fault = reference::check_choice(logits, routing, bias, ids)) {
    return make_text(fmt::format(R"({{"fault": "{}"}})", *fault));
  }
  return make_text(
      fmt::format(R"({{"weights": {}}})", json_of(reference::weigh(logits, routing, ids).values)));
}

}  // namespace moefuse::python
