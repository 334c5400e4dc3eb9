// Straight to stderr, as some of llama.cpp's programs silence ggml's log.
#include "report.h"

#include <fmt/core.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <stdexcept>

#include "recording.h"

namespace moefuse::llama {
namespace {

bool is_on(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

class Runs {
 public:
  std::atomic<std::int64_t>& of(graph::Pattern pattern) {
    return counts_[static_cast<std::size_t>(pattern)];
  }

  ~Runs() {
    if (!is_on("MOEFUSE_LLAMA_COUNTS")) return;
    for (const graph::Pattern pattern : graph::kPatterns) {
      const graph::Count count = graph::fusion_count(pattern);
      fmt::print(stderr, "moefuse: {}: fused {}, declined {}, ran {}\n", to_string(pattern),
                 count.fused, count.declined, of(pattern).load());
    }
  }

 private:
  std::array<std::atomic<std::int64_t>, graph::kPatterns.size()> counts_{};
};

Runs runs;

void record(std::span<const graph::Node> nodes, const char* path) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::ofstream file(path, std::ios::app);
  write_graph(nodes, file);
  if (!file.flush())
    throw std::runtime_error(fmt::format("MOEFUSE_LLAMA_RECORD: cannot write to {}", path));
}

}  // namespace

void tell(std::string_view message) { fmt::print(stderr, "moefuse: {}\n", message); }

void report_plan(std::span<const graph::Node> nodes, const graph::Plan& plan) {
  if (is_on("MOEFUSE_LLAMA_EXPLAIN")) fmt::print(stderr, "{}", graph::explain(nodes, plan));
  if (is_on("MOEFUSE_LLAMA_RECORD")) record(nodes, std::getenv("MOEFUSE_LLAMA_RECORD"));
}

void report_run(graph::Pattern pattern) { ++runs.of(pattern); }

}  // namespace moefuse::llama
