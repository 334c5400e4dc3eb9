#include "cli/model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "checkpoint/files/file.h"
#include "cli/progress.h"
#include "core/fail.h"
#include "core/parts.h"
#include "core/threads.h"
#include "core/validate.h"
#include "cpu/backend.h"
#include "cuda/launch/backend.h"
#include "cuda/runtime/device.h"
#include "presets/presets.h"

namespace moefuse::cli {
namespace {

Placement on_cpu(std::optional<std::string> why_not_gpu) {
  const int threads = thread_count();
  return {.description = fmt::format("{}, {} thread{}", cpu::instruction_set(), threads,
                                     threads == 1 ? "" : "s"),
          .why_not_gpu = std::move(why_not_gpu)};
}

}  // namespace

Model::Model(std::string name, std::optional<int> layer,
             const std::optional<std::string>& downloaded_to,
             std::optional<ActivationFormat> activations)
    : name_(std::move(name)), folder_(downloaded_to.value_or(name_)) {
  inspect(layer);
  info_.shapes = with_activations(info_.shapes, activations);
  validate(info_.shapes);
}

void Model::inspect(std::optional<int> layer) {
  // The user's own folder comes before a preset of the same name.
  const std::vector<std::string> presets = checkpoint::preset_names();
  if (std::ranges::count(presets, name_) > 0 && !checkpoint::is_present(name_ + "/config.json")) {
    if (layer) fail("--layer: expected none for the preset {}, got {}", name_, *layer);
    info_.shapes = checkpoint::preset_shapes(name_);
    title_ = fmt::format("{} (a preset: true shape, seeded random weights)", name_);
    return;
  }
  if (!checkpoint::is_present(folder_)) {
    fail("MODEL: expected a checkpoint folder or a preset ({}), got '{}', which is neither{}",
         fmt::join(presets, ", "), name_,
         std::ranges::count(name_, '/') == 1
             ? ". The command that pip installs also takes owner/name on the Hub"
             : "");
  }
  info_ = checkpoint::inspect_layer(folder_, layer);
  layer_ = info_.layer;
  title_ = fmt::format("{} ({}, layer {}{})", name_, info_.family, info_.layer,
                       info_.is_latent ? ", without its latent projections and shared expert" : "");
}

LayerSpec Model::load(Device device) const {
  const Progress progress(is_preset() ? "making the weights" : "loading the weights");
  return with_activations(is_preset() ? checkpoint::make_preset(name_).to(device)
                                      : checkpoint::load_layer(folder_, layer_, device),
                          shapes().experts.activations);
}

Placement place(const LayerSpec& shapes, std::string_view device_name) {
  const bool automatic = device_name == "auto";
  const Device device = find_device(device_name);
  if (device.kind == DeviceKind::kCpu) {
    return on_cpu(automatic ? cuda::why_unavailable(0) : std::nullopt);
  }
  if (auto objection = cuda::why_unsupported(shapes)) {
    if (automatic) return on_cpu(std::move(objection));
    fail("--device {}: {}", device_name, *objection);
  }
  const cuda::Target target = cuda::target_of(device.index);
  const std::string& name = cuda::device_info(device.index).name;
  return {.device = device,
          .description = target.is_borrowed ? name + ", as " + target.name() : name};
}

void print_heading(const Model& model, const Placement& placement) {
  const LayerSpec& spec = model.shapes();
  fmt::print("model   {}\n", model.title());
  fmt::print("layer   hidden {}, {} of {} experts of width {}{}, {}\n", spec.experts.hidden_width(),
             spec.routing.top_k, spec.routing.num_experts, spec.experts.expert_width(),
             spec.shared ? " and a shared one" : "", to_string(spec.experts.gate_up.dtype));
  fmt::print("device  {} ({})\n", to_string(placement.device), placement.description);
  if (placement.why_not_gpu) fmt::print("        not on a GPU: {}\n", *placement.why_not_gpu);
}

}  // namespace moefuse::cli
