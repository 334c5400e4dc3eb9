#pragma once

#include <optional>
#include <string>

namespace moefuse::llama {

// ggml's tables of ops and functions change while its API version stays the same, and a mismatch
// crashes or misreads graphs. This says how the running ggml differs from the one in the build.
std::optional<std::string> why_host_differs();

}  // namespace moefuse::llama
