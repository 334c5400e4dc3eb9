// Which of ggml's nodes the plug-in asks for.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <optional>
#include <string>

namespace moefuse::llama {

// Those of MoE chains and few others, since each switch between back ends costs time.
bool claims(const ggml_tensor& node);

// What the kernels lack for these weights of an expert product, such as "the type iq1_s".
std::optional<std::string> why_not_experts(const ggml_tensor& weights);
bool is_router(const ggml_tensor& weights);
// The plug-in leaves such a batch for llama.cpp to offload.
bool goes_to_a_gpu(const ggml_tensor& weights, std::int64_t tokens);

bool is_in_our_memory(const ggml_tensor& tensor);
bool is_our_weight(const ggml_tensor& tensor);
bool is_view(const ggml_tensor& node);

}  // namespace moefuse::llama
