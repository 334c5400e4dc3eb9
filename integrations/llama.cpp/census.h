// Counts the MoE layers of a model's first graph, for the line that tells the user what runs.
#pragma once

#include <ggml.h>

#include <map>
#include <optional>
#include <set>
#include <string>

#include "moefuse/graph.h"

namespace moefuse::llama {

class Census {
 public:
  // Takes each part of a graph that comes to the plug-in. Returns the line once, with the last.
  std::optional<std::string> count(const ggml_cgraph& part, const graph::Plan& plan);

 private:
  bool survey(const ggml_cgraph& part);
  void note_obstacle(const ggml_tensor& product, std::string obstacle);
  std::string summary() const;

  bool is_done_ = false;
  // By each layer's name: what keeps it out, or nothing.
  std::map<std::string, std::string> layers_;
  // The weights of the expert products that are still to come.
  std::set<std::string> awaited_;
  bool holds_experts_ = false;
  bool holds_forced_weights_ = false;
};

}  // namespace moefuse::llama
