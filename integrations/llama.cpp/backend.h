// The ggml back end that runs a graph: fused groups on our kernels, and the rest on ggml's.
#pragma once

#include <ggml-backend.h>

namespace moefuse::llama {

inline constexpr const char* kName = "moefuse";

// Null if the host has no CPU back end.
ggml_backend_t make_backend(ggml_backend_dev_t device);
void set_threads(ggml_backend_t backend, int threads);

}  // namespace moefuse::llama
