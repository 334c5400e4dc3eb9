#pragma once

#include <optional>
#include <string>

namespace moefuse::llama {

// ggml's tables of ops and functions change while its API version stays the same, and a mismatch
// crashes or misreads graphs. Unless the running ggml is known to be the one in the build, this
// says how they differ, and what to do.
std::optional<std::string> why_host_differs();

}  // namespace moefuse::llama
