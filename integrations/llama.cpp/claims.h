// Which of ggml's nodes the plug-in asks for.
#pragma once

#include <ggml.h>

namespace moefuse::llama {

// Those of MoE chains and few others, since each switch between back ends costs time.
bool claims(const ggml_tensor& node);

bool is_view(const ggml_tensor& node);

}  // namespace moefuse::llama
