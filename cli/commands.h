// The subcommands. Each prints its report to standard output, and throws when it fails.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/model.h"

namespace moefuse::cli {

struct RunOptions {
  std::int64_t tokens = 16;
  std::optional<std::string> input = {};
  std::optional<std::string> output = {};
};

// In `CheckOptions::activations`, the model's own.
inline constexpr const char* kOwnActivation = "model";

// Without `tokens`, a command takes sizes that suit the device.
struct CheckOptions {
  std::vector<std::int64_t> tokens = {};
  std::vector<std::string> activations = {kOwnActivation};
};

struct BenchOptions {
  std::vector<std::int64_t> tokens = {};
  bool json = false;
  // An SVG file.
  std::optional<std::string> plot = {};
};

void run(const Model& model, const Placement& placement, const RunOptions& options);
void check(const Model& model, const Placement& placement, const CheckOptions& options);
void bench(const Model& model, const Placement& placement, const BenchOptions& options);
void explain(const Model& model, const Placement& placement);
void warm(const Model& model, const std::string& input_dtype,
          const std::optional<std::string>& architecture);

}  // namespace moefuse::cli
