// Float64 is too slow for a large batch, so it judges a sample of one run's rows. Every other batch
// size, order and setting must then give that run's bits.
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <stdexcept>

#include "cli/choice.h"
#include "cli/commands.h"
#include "cli/extras.h"
#include "cli/progress.h"
#include "cli/same_bits.h"
#include "core/fail.h"
#include "core/threads.h"
#include "cuda/launch/backend.h"
#include "presets/random.h"
#include "reference/compare.h"

namespace moefuse::cli {
namespace {

// The accuracy bounds over a batch apply from this many tokens.
constexpr std::int64_t kSampleSize = 64;
constexpr const char* kSwapVariable = "MOEFUSE_SWAP_AB";

using Failures = std::vector<std::string>;

// The first rows, which small batches hold, and then others spread evenly to the last.
std::vector<std::int64_t> sample_rows(std::int64_t rows) {
  constexpr std::int64_t kHalf = kSampleSize / 2;
  std::vector<std::int64_t> sample;
  for (std::int64_t i = 0; i < kHalf; ++i) sample.push_back(i);
  for (std::int64_t i = 1; i <= kHalf; ++i)
    sample.push_back(kHalf - 1 + i * (rows - kHalf) / kHalf);
  return sample;
}

LayerSpec with_activation(LayerSpec spec, const std::string& name) {
  if (name == kOwnActivation) return spec;
  spec.experts.activation = Activation::named(name);
  if (spec.shared) spec.shared->activation = spec.experts.activation;
  return spec;
}

void print_error(std::string_view against, const reference::Error& error) {
  fmt::print("  error against {:<30} batch {:.2e}, worst token {:.2e}\n", against, error.batch,
             error.worst_token);
}

std::optional<std::string> check_choice(const LayerSpec& spec,
                                        const reference::Values& router_input, const Extras& extras,
                                        const reference::Ids& ids) {
  if (!spec.expert_table || !extras.token_ids) {
    return reference::check_choice(reference::logits(spec, router_input), spec.routing,
                                   spec.selection_bias, ids);
  }
  const reference::Ids token_ids = reference::read_ids(*extras.token_ids);
  if (reference::look_up_experts(*spec.expert_table, token_ids.values).values == ids.values)
    return std::nullopt;
  return "expected the tokens' rows of expert_table, got other ids";
}

void check_accuracy(const LayerSpec& host_spec, const Layer& layer, const Tensor& x,
                    const Tensor& output, Failures& failures) {
  using reference::Activations;
  const std::vector<std::int64_t> sample = sample_rows(x.shape[0]);
  const Tensor sampled_x = gather_rows(x, sample);
  const reference::Values input = reference::read_values(sampled_x);
  const reference::Ids ids = chosen_experts(layer, sampled_x.to(layer.device()));
  const Extras extras = made_up_extras(host_spec, sampled_x);
  const reference::Values router_input =
      reference::read_values(extras.router_input.value_or(sampled_x));
  if (const auto wrong = check_choice(host_spec, router_input, extras, ids)) {
    fmt::print("  choice of experts: FAILED\n");
    failures.push_back("choice of experts: " + *wrong);
    return;
  }

  std::optional<Progress> progress("evaluating in float64");
  std::optional<reference::Values> quantised;
  if (cuda::has_fp8_activations(host_spec.experts, layer.device()) ||
      (host_spec.shared && cuda::has_fp8_activations(*host_spec.shared, layer.device()))) {
    quantised = reference::layer(host_spec, input, ids, Activations::kFp8, router_input);
  }
  const reference::Verdict verdict = reference::judge(
      reference::read_values(gather_rows(output, sample)),
      reference::layer(host_spec, input, ids, Activations::kExact, router_input), quantised);
  progress.reset();
  fmt::print("  {} of {} tokens met float64, for the choice of experts and the output: {}\n",
             sample.size(), x.shape[0], verdict.failure ? "FAILED" : "ok");
  print_error("float64", verdict.against_exact);
  if (verdict.against_quantised) {
    print_error("float64 with FP8 activations", *verdict.against_quantised);
  }
  if (verdict.failure) failures.push_back("accuracy: " + *verdict.failure);
}

// One way to run a layer, which must not change its bits. The first in a list is the usual one.
struct Setting {
  std::string name;
  // Takes effect on layers that are made afterwards.
  std::function<void()> apply;
  bool batch_sizes_only = false;
};

std::vector<Setting> gpu_settings() {
  if (const char* forced = std::getenv(kSwapVariable); forced != nullptr && *forced != '\0') {
    return {{fmt::format("swapAB {}", forced), [] {}}};
  }
  return {{"swapAB auto", [] { unsetenv(kSwapVariable); }},
          {"swapAB 0", [] { setenv(kSwapVariable, "0", 1); }},
          {"swapAB 1", [] { setenv(kSwapVariable, "1", 1); }}};
}

std::vector<Setting> cpu_settings() {
  const int usual = thread_count();
  std::vector<Setting> settings;
  for (const int threads : {usual, usual / 2, usual + 1}) {
    if (threads == 0 || (!kHasThreads && threads != usual)) continue;
    settings.push_back({.name = fmt::format("threads {}", threads),
                        .apply = [threads] { set_thread_count(threads); },
                        .batch_sizes_only = threads != usual});
  }
  return settings;
}

struct Trial {
  std::string name;
  std::function<SameBits::Difference(const Layer&)> run;
};

// One for each batch size, and then the others.
std::vector<Trial> make_trials(const SameBits& bits, const std::vector<std::int64_t>& sizes) {
  const std::int64_t rows = bits.first_output().shape[0];
  std::vector<Trial> trials;
  const auto add_prefix = [&](std::string name, std::int64_t tokens) {
    trials.push_back({std::move(name),
                      [&bits, tokens](const Layer& layer) { return bits.prefix(layer, tokens); }});
  };
  for (const std::int64_t tokens : sizes) add_prefix(fmt::format("T={}", tokens), tokens);
  trials.push_back({"alone", [&bits, rows](const Layer& layer) {
                      return bits.each_alone(layer, sample_rows(rows));
                    }});
  trials.push_back({"shuffled", [&bits](const Layer& layer) { return bits.shuffled(layer); }});
  add_prefix("rerun", rows);
  return trials;
}

void check_bits(const LayerSpec& spec, const SameBits& bits, const std::vector<Setting>& settings,
                const std::vector<std::int64_t>& sizes, Failures& failures) {
  const std::vector<Trial> trials = make_trials(bits, sizes);
  fmt::print("  {:<12}", "same bits");
  for (const Trial& trial : trials) fmt::print(" {:>8}", trial.name);
  fmt::print("\n");
  for (const Setting& setting : settings) {
    setting.apply();
    const Layer layer(spec);
    std::string line = fmt::format("  {:<12}", setting.name);
    for (const Trial& trial :
         std::span(trials).first(setting.batch_sizes_only ? sizes.size() : trials.size())) {
      const Progress progress(fmt::format("{}, {}", setting.name, trial.name));
      const SameBits::Difference difference = trial.run(layer);
      line += fmt::format(" {:>8}", difference ? "FAILED" : "ok");
      if (difference) {
        failures.push_back(fmt::format("{}, {}: {}", setting.name, trial.name, *difference));
      }
    }
    fmt::print("{}\n", line);
  }
  settings.front().apply();
}

}  // namespace

void check(const Model& model, const Placement& placement, const CheckOptions& options) {
  std::vector<std::int64_t> sizes = options.tokens;
  if (sizes.empty()) {
    sizes = {1, 7, 64};
    if (placement.on_gpu()) sizes.insert(sizes.end(), {513, 4096});
  }
  // Refuses an unknown name before the weights are read.
  for (const std::string& name : options.activations) with_activation(model.shapes(), name);

  print_heading(model, placement);
  const LayerSpec host_spec = model.load(Device::cpu());
  const LayerSpec device_spec = host_spec.to(placement.device);
  const Tensor x = checkpoint::random_hidden_states(std::max(kSampleSize, std::ranges::max(sizes)),
                                                    host_spec.experts.hidden_width(), 0);
  const std::vector<Setting> settings = placement.on_gpu() ? gpu_settings() : cpu_settings();

  std::size_t failed = 0;
  for (const std::string& name : options.activations) {
    fmt::print("\nactivation: {}\n", name == kOwnActivation ? "the model's own" : name);
    const Layer layer(with_activation(device_spec, name));
    const SameBits bits = with_progress("running", [&] { return SameBits(layer, x); });
    Failures failures;
    check_accuracy(with_activation(host_spec, name), layer, x, bits.first_output(), failures);
    check_bits(layer.spec(), bits, settings, sizes, failures);
    for (const std::string& failure : failures) fmt::print("  FAILED {}\n", failure);
    failed += failures.size();
  }
  if (failed > 0) fail<std::runtime_error>("{}: {} of the checks failed", model.name(), failed);
  fmt::print("\npassed\n");
}

}  // namespace moefuse::cli
