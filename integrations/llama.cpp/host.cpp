#include "host.h"

#include <fmt/core.h>
#include <ggml.h>

#include <algorithm>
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

// A packaged llama.cpp reports its packager's commit, and ships no private headers. These are
// tested with the headers of another commit, whose layouts are the same.
struct Pair {
  std::string_view host;
  std::string_view headers;
  std::string_view advice;
};

constexpr Pair kPairs[] = {
    {"0.12.0/3c585b3", "0.11.1/7d442ab",
     "This is conda-forge's build b9222: use the plug-in that `make llama-conda` builds."}};

constexpr std::string_view kUnknown = "unknown";
constexpr std::size_t kCommitDigits = 7;

// A hash may be longer, and has "-dirty" after it if the source was edited or merely unpacked.
std::string identity(std::string_view version, std::string_view commit) {
  return fmt::format("{}/{}", version, commit.substr(0, kCommitDigits));
}

// One version spans many commits, and so may span two layouts.
bool is_known(std::string_view built, std::string_view host) {
  const auto is_listed = [&](const Pair& pair) {
    return pair.host == host && pair.headers == built;
  };
  return (built == host && !host.ends_with(kUnknown)) || host == MOEFUSE_LLAMA_HOST ||
         std::ranges::any_of(kPairs, is_listed);
}

std::string advice_for(std::string_view host) {
  const auto* const pair = std::ranges::find(kPairs, host, &Pair::host);
  if (pair != std::end(kPairs)) return std::string(pair->advice);
  if (host.starts_with(MOEFUSE_GGML_VERSION "/")) {
    return fmt::format(
        "If this program was built from the same source as the plug-in, configure that with "
        "-DMOEFUSE_LLAMA_HOST={} and build it again. If not, set MOEFUSE_LLAMA_SOURCE to this "
        "program's source, or run `make llama` for a llama.cpp that fits.",
        host);
  }
  return "Build the plug-in with MOEFUSE_LLAMA_SOURCE set to this program's source, or run `make "
         "llama` for a llama.cpp that fits.";
}

}  // namespace

std::optional<std::string> why_host_differs() {
  const std::string built = identity(MOEFUSE_GGML_VERSION, MOEFUSE_GGML_COMMIT);
  const std::string host = identity(ggml_version(), ggml_commit());
  if (!is_known(built, host)) {
    return fmt::format("the plug-in was built for ggml {} ({}), and this program has {} ({}). {}",
                       MOEFUSE_GGML_VERSION, MOEFUSE_GGML_COMMIT, ggml_version(), ggml_commit(),
                       advice_for(host));
  }
  for (const auto& [op, name] : kOpNames) {
    if (ggml_op_name(op) != name) {
      return fmt::format(
          "op {} is {} in the plug-in's ggml, and {} in this program's. Build both from one "
          "source.",
          static_cast<int>(op), name, ggml_op_name(op));
    }
  }
  return std::nullopt;
}

}  // namespace moefuse::llama
