// What every subcommand starts from: a layer, and a device for it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/loader/checkpoint.h"

namespace moefuse::cli {

// A preset, or one layer of a checkpoint folder. No weights are read until `load`.
class Model {
 public:
  // `downloaded_to` is the folder of a model that is named as on the Hub.
  Model(std::string name, std::optional<int> layer, const std::optional<std::string>& downloaded_to,
        std::optional<ActivationFormat> activations);

  const std::string& name() const { return name_; }
  bool is_preset() const { return !layer_; }
  std::optional<int> layer() const { return layer_; }
  // The name, and what it stands for.
  const std::string& title() const { return title_; }
  const LayerSpec& shapes() const { return info_.shapes; }
  // A preset has only the shapes.
  const checkpoint::LayerInfo& info() const { return info_; }

  LayerSpec load(Device device) const;

 private:
  void inspect(std::optional<int> layer);

  std::string name_;
  std::string folder_;
  std::optional<int> layer_;
  std::string title_;
  checkpoint::LayerInfo info_;
};

struct Placement {
  Device device = {};
  // The hardware, in words.
  std::string description = {};
  // Why "auto" fell to the CPU.
  std::optional<std::string> why_not_gpu = {};

  bool on_gpu() const { return device.kind == DeviceKind::kCuda; }
};

// Resolves --device for this layer.
Placement place(const LayerSpec& shapes, std::string_view device_name);

// The lines that start a report.
void print_heading(const Model& model, const Placement& placement);

}  // namespace moefuse::cli
