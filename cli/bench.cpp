#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/files/file.h"
#include "cli/choice.h"
#include "cli/commands.h"
#include "cli/extras.h"
#include "cli/limits.h"
#include "cli/plot.h"
#include "cli/progress.h"
#include "cli/stopwatch.h"
#include "cuda/launch/backend.h"
#include "cuda/runtime/device.h"
#include "presets/random.h"

namespace moefuse::cli {
namespace {

constexpr int kSamples = 9;

// One call. Its work is that of the experts' weights, and leaves out the router's.
struct Measurement {
  std::int64_t tokens = 0;
  double seconds = 0;
  // Means over the inputs that were timed.
  double experts_touched = 0;
  double bytes = 0;
  double flops = 0;

  double memory_seconds(const Limits& limits) const {
    return limits.start_seconds + bytes / limits.bytes_per_second;
  }
  double compute_seconds(const Limits& limits) const { return flops / limits.flops_per_second; }
  double floor_seconds(const Limits& limits) const {
    return std::max(memory_seconds(limits), compute_seconds(limits));
  }
  const char* bound(const Limits& limits) const {
    return memory_seconds(limits) < compute_seconds(limits) ? "compute" : "memory";
  }
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

Tensor make_input(const Layer& layer, std::int64_t tokens, std::uint64_t seed) {
  return checkpoint::random_hidden_states(tokens, layer.spec().experts.hidden_width(), seed)
      .to(layer.device());
}

// Totals over the calls. Identity experts have no weights, and do not count.
struct Usage {
  double calls = 0;
  double experts = 0;
  double slots = 0;
};

void add_usage(const Layer& layer, const Tensor& x, Usage& usage) {
  std::set<std::int64_t> touched;
  const reference::Ids ids = chosen_experts(layer, x);
  for (const std::int64_t id : ids.values) {
    if (id < 0 || id >= layer.spec().experts.num_experts()) continue;
    touched.insert(id);
    ++usage.slots;
  }
  usage.experts += static_cast<double>(touched.size());
  ++usage.calls;
}

Measurement account(const LayerSpec& spec, std::int64_t tokens, double seconds,
                    const Usage& usage) {
  const double touched = usage.experts / usage.calls;
  Measurement result{.tokens = tokens, .seconds = seconds, .experts_touched = touched};
  const auto add = [&](const ExpertsSpec& experts, double read, double rows) {
    const double matrices = experts.activation.has_gate() ? 3 : 2;
    const DType format = experts.gate_up.dtype;
    const double weights = matrices * experts.hidden_width() * experts.expert_width();
    result.bytes +=
        read * weights * static_cast<double>(size_of(format)) / values_per_element(format);
    result.flops += 2 * weights * rows;
  };
  add(spec.experts, touched, usage.slots / usage.calls);
  if (spec.shared) add(*spec.shared, 1, static_cast<double>(tokens));
  return result;
}

// Small batches need many inputs, so that a call finds its experts in memory and not in L2.
int calls_in_graph(std::int64_t tokens) {
  if (tokens <= 8) return 16;
  if (tokens <= 64) return 8;
  return tokens <= 512 ? 4 : 2;
}

Measurement measure_on_gpu(const Layer& layer, std::int64_t tokens) {
  const Device device = layer.device();
  const int calls = calls_in_graph(tokens);
  std::vector<Tensor> inputs;
  std::vector<Extras> extras;
  Usage usage;
  for (int call = 0; call < calls; ++call) {
    inputs.push_back(make_input(layer, tokens, call));
    extras.push_back(made_up_extras(layer.spec(), inputs.back()));
    add_usage(layer, inputs.back(), usage);
  }
  const Tensor out = Tensor::empty(inputs[0].dtype, inputs[0].shape, device);

  const std::shared_ptr<void> stream_owner = cuda::create_stream(device.index);
  const Stream stream{stream_owner.get()};
  layer(inputs[0], out, stream, extras[0]);
  synchronize(device, stream);
  const cuda::Graph graph(device.index, stream, [&] {
    for (int call = 0; call < calls; ++call) layer(inputs[call], out, stream, extras[call]);
  });
  graph.replay(stream);  // The first replay also uploads the graph.
  std::vector<double> samples(kSamples);
  for (double& sample : samples) sample = graph.timed_replay_us(stream) * 1e-6 / calls;
  return account(layer.spec(), tokens, median(samples), usage);
}

Measurement measure_on_cpu(const Layer& layer, std::int64_t tokens) {
  constexpr std::size_t kFewestSamples = 3;
  constexpr double kEnoughSeconds = 0.5;
  const Tensor warm_up = make_input(layer, tokens, 0);
  const Tensor out = Tensor::empty(warm_up.dtype, warm_up.shape);
  layer(warm_up, out, {}, made_up_extras(layer.spec(), warm_up));

  std::vector<double> samples;
  Usage usage;
  double spent = 0;
  while (samples.size() < kFewestSamples || (samples.size() < kSamples && spent < kEnoughSeconds)) {
    const Tensor x = make_input(layer, tokens, samples.size() + 1);
    const Extras extras = made_up_extras(layer.spec(), x);
    samples.push_back(seconds_of([&] { layer(x, out, {}, extras); }));
    spent += samples.back();
    add_usage(layer, x, usage);
  }
  return account(layer.spec(), tokens, median(samples), usage);
}

void print_table_heading(const std::optional<Limits>& limits) {
  if (limits) {
    fmt::print("limit   {:.0f} GB/s and {:.0f} GFLOP/s, {}\n", limits->bytes_per_second / 1e9,
               limits->flops_per_second / 1e9, limits->source);
  } else {
    fmt::print("limit   unknown for this card\n");
  }
  fmt::print("\n{:>7}{:>13}{:>9}{:>9}{:>10}{:>13}  {}\n", "tokens", "time (us)", "experts", "GB/s",
             "GFLOP/s", "floor (us)", "share of the limit");
}

void print_row(const Measurement& row, const std::optional<Limits>& limits) {
  fmt::print("{:>7}{:>13.1f}{:>9.1f}{:>9.1f}{:>10.0f}", row.tokens, row.seconds * 1e6,
             row.experts_touched, row.bytes / row.seconds / 1e9, row.flops / row.seconds / 1e9);
  if (!limits) return fmt::print("{:>13}  unknown\n", "-");
  const double floor = row.floor_seconds(*limits);
  fmt::print("{:>13.1f}  {:>3.0f}% ({})\n", floor * 1e6, 100 * floor / row.seconds,
             row.bound(*limits));
}

using Json = nlohmann::ordered_json;

Json to_json(const Measurement& row, const std::optional<Limits>& limits) {
  return {{"tokens", row.tokens},
          {"time_us", row.seconds * 1e6},
          {"experts_touched", row.experts_touched},
          {"bytes", row.bytes},
          {"flops", row.flops},
          {"floor_us", limits ? Json(row.floor_seconds(*limits) * 1e6) : Json()},
          {"share_of_limit", limits ? Json(row.floor_seconds(*limits) / row.seconds) : Json()},
          {"bound", limits ? Json(row.bound(*limits)) : Json()}};
}

void print_json(const Model& model, const Placement& placement, const std::optional<Limits>& limits,
                const std::vector<Measurement>& rows) {
  Json report = {{"model", model.name()},
                 {"layer", model.layer() ? Json(*model.layer()) : Json()},
                 {"random_weights", model.is_preset()},
                 {"device", to_string(placement.device)},
                 {"hardware", placement.description},
                 {"why_not_gpu", placement.why_not_gpu ? Json(*placement.why_not_gpu) : Json()},
                 {"limits", nullptr}};
  if (limits) {
    report["limits"] = {{"bytes_per_second", limits->bytes_per_second},
                        {"flops_per_second", limits->flops_per_second},
                        {"source", limits->source}};
  }
  for (const Measurement& row : rows) report["results"].push_back(to_json(row, limits));
  fmt::print("{}\n", report.dump(2, ' ', false, Json::error_handler_t::replace));
}

void write_plot(const std::string& path, const Model& model, const Placement& placement,
                const std::optional<Limits>& limits, const std::vector<Measurement>& rows) {
  std::vector<PlotPoint> points;
  for (const Measurement& row : rows) {
    points.push_back({.tokens = row.tokens, .seconds = row.seconds});
    if (limits) points.back().floor_seconds = row.floor_seconds(*limits);
  }
  const std::string svg = plot_times(
      model.title(), fmt::format("{} ({})", to_string(placement.device), placement.description),
      points);
  std::ofstream file(path);
  if (!(file << svg << std::flush)) {
    checkpoint::fail_in(path, "cannot be written: {}", std::strerror(errno));
  }
}

}  // namespace

void bench(const Model& model, const Placement& placement, const BenchOptions& options) {
  const Device device = placement.device;
  std::vector<std::int64_t> sizes = options.tokens;
  if (sizes.empty()) {
    sizes = {1, 8, 64};
    if (placement.on_gpu()) sizes.insert(sizes.end(), {512, 4096, 16384});
  }

  if (!options.json) print_heading(model, placement);
  const std::optional<Limits> limits =
      placement.on_gpu()
          ? gpu_limits(device.index, cuda::has_fp8_activations(model.shapes().experts, device))
          : measure_cpu_limits();
  const Layer layer(model.load(device));
  if (!options.json) print_table_heading(limits);

  std::vector<Measurement> rows;
  for (const std::int64_t tokens : sizes) {
    rows.push_back(with_progress(fmt::format("timing {} tokens", tokens), [&] {
      return placement.on_gpu() ? measure_on_gpu(layer, tokens) : measure_on_cpu(layer, tokens);
    }));
    if (!options.json) print_row(rows.back(), limits);
  }
  if (options.json) print_json(model, placement, limits, rows);
  if (options.plot) write_plot(*options.plot, model, placement, limits, rows);
}

}  // namespace moefuse::cli
