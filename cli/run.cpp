#include <fmt/format.h>
#include <fmt/ranges.h>

#include "checkpoint/loader/stack.h"
#include "cli/commands.h"
#include "cli/extras.h"
#include "cli/progress.h"
#include "cli/stopwatch.h"
#include "core/argument.h"
#include "moefuse/layer.h"
#include "presets/random.h"

namespace moefuse::cli {
namespace {

constexpr const char* kTensorName = "hidden_states";

struct Input {
  // [T, H].
  Tensor rows;
  // As stored, such as [batch, sequence, H]. The output gets it too.
  checkpoint::Shape shape;
};

const checkpoint::StoredTensor& find(const std::string& path, const checkpoint::Header& header,
                                     const std::string& name) {
  const auto found = header.find(name);
  if (found == header.end()) {
    checkpoint::fail_in(path, "expected a tensor named {}, got {}{}", name,
                        header.empty() ? "none" : header.begin()->first,
                        header.size() > 1 ? fmt::format(" and {} more", header.size() - 1) : "");
  }
  return found->second;
}

Input read_input(const std::string& path, const std::string& name, std::int64_t width) {
  const checkpoint::Header header = checkpoint::read_safetensors_header(path);
  const checkpoint::StoredTensor& stored = find(path, header, name);
  const DType dtype = stored.dtype(kFloatTypes);
  if (stored.shape.empty() || stored.shape.back() != width) {
    checkpoint::fail_in<ArgumentError>(path, "{}: expected shape [..., {}], got [{}]", name, width,
                                       fmt::join(stored.shape, ", "));
  }
  const std::int64_t tokens = stored.bytes / size_of(dtype) / width;
  return {checkpoint::Stack{dtype, {tokens, width}, {stored}}.load(Device::cpu()), stored.shape};
}

// Those that the layer cannot run without. The call checks that they have a row for each token.
Extras read_extras(const std::string& path, const LayerSpec& spec, Device device) {
  Extras extras;
  if (spec.needs_router_input()) {
    extras.router_input = read_input(path, "router_input", spec.router_width()).rows.to(device);
  }
  if (spec.expert_table) {
    const checkpoint::Header header = checkpoint::read_safetensors_header(path);
    const checkpoint::StoredTensor& stored = find(path, header, "token_ids");
    const DType dtype = stored.dtype(kIdTypes);
    extras.token_ids =
        checkpoint::Stack{dtype, {stored.bytes / size_of(dtype)}, {stored}}.load(device);
  }
  return extras;
}

}  // namespace

void run(const Model& model, const Placement& placement, const RunOptions& options) {
  const std::int64_t width = model.shapes().experts.hidden_width();
  const Input input = options.input
                          ? read_input(*options.input, kTensorName, width)
                          : Input{checkpoint::random_hidden_states(options.tokens, width, 0),
                                  {options.tokens, width}};
  const Device device = placement.device;
  const Tensor x = input.rows.to(device);
  const Extras extras = options.input ? read_extras(*options.input, model.shapes(), device)
                                      : made_up_extras(model.shapes(), x);
  print_heading(model, placement);
  fmt::print("input   {} [{}], {}\n", to_string(input.rows.dtype), fmt::join(input.shape, ", "),
             options.input ? "from " + *options.input : "seeded random values");

  const Layer layer(model.load(device));
  const Tensor out = Tensor::empty(x.dtype, x.shape, device);
  const double seconds = with_progress("running", [&] {
    layer.warm(x.dtype);
    return seconds_of([&] {
      layer(x, out, {}, extras);
      synchronize(device);
    });
  });
  fmt::print("time    {:.3f} ms for one cold call (bench times warm ones)\n", seconds * 1e3);

  if (!options.output) return;
  checkpoint::write_safetensors(*options.output, kTensorName, out.to(Device::cpu()), input.shape);
  fmt::print("output  {}\n", *options.output);
}

}  // namespace moefuse::cli
