#include "host.h"

#include <fmt/core.h>
#include <ggml.h>

#include <string_view>
#include <utility>

namespace moefuse::llama {
namespace {

// Spread over the table up to the last that we read, so that an op added or removed before it
// shows.
constexpr std::pair<ggml_op, std::string_view> kOpNames[] = {{GGML_OP_ADD_ID, "ADD_ID"},
                                                             {GGML_OP_DIV, "DIV"},
                                                             {GGML_OP_SUM_ROWS, "SUM_ROWS"},
                                                             {GGML_OP_MUL_MAT_ID, "MUL_MAT_ID"},
                                                             {GGML_OP_VIEW, "VIEW"},
                                                             {GGML_OP_SOFT_MAX, "SOFT_MAX"},
                                                             {GGML_OP_CLAMP, "CLAMP"},
                                                             {GGML_OP_ARGSORT, "ARGSORT"},
                                                             {GGML_OP_FILL, "FILL"},
                                                             {GGML_OP_UNARY, "UNARY"},
                                                             {GGML_OP_GLU, "GLU"}};

// The host has a short hash, with "-dirty" after it if its source was edited. A source that was no
// git checkout has no commit.
bool is_same_commit(std::string_view built, std::string_view host) {
  return built.empty() || host == "unknown" || built.starts_with(host.substr(0, host.find('-')));
}

}  // namespace

std::optional<std::string> why_host_differs() {
  const std::string_view commit = MOEFUSE_GGML_COMMIT;
  if (std::string_view(ggml_version()) != MOEFUSE_GGML_VERSION ||
      !is_same_commit(commit, ggml_commit())) {
    return fmt::format("the plug-in was built for ggml {} ({}), and this program has {} ({})",
                       MOEFUSE_GGML_VERSION, commit.empty() ? "unknown" : commit.substr(0, 7),
                       ggml_version(), ggml_commit());
  }
  for (const auto& [op, name] : kOpNames) {
    if (ggml_op_name(op) != name) {
      return fmt::format("op {} is {} in the plug-in's ggml, and {} in this program's",
                         static_cast<int>(op), name, ggml_op_name(op));
    }
  }
  return std::nullopt;
}

}  // namespace moefuse::llama
