// What is done to our part of a graph before ggml gives its tensors their memory.
#pragma once

#include <ggml.h>

#include <span>
#include <vector>

namespace moefuse::llama {

// No op that we claim has more. A tensor's later sources only keep memory in use.
inline constexpr int kMaxOperands = 3;

inline std::span<ggml_tensor* const> operands(const ggml_tensor& node) {
  return {node.src, kMaxOperands};
}

// Turns `(down * scale) * weight`, which is Gemma-4's, into `down * (scale * weight)`. Both factors
// have a value for each slot, so the planner then sees the usual chain.
void fold_expert_scales(ggml_cgraph& part);

// A group reads its inputs in its last node's turn, and by then ggml's allocator could have given
// their memory to the output. These are the small tensors that routing and the experts read.
std::vector<ggml_tensor*> group_inputs(const ggml_cgraph& part);

template <typename Allocator>
void keep_until(ggml_tensor& input, ggml_tensor& last, Allocator* allocator) {
  allocator->add_alloc_dep(allocator->user_data, &input, &last);
}

// For a ggml that has no call for it. Its allocator counts every source of a node, read or not.
void keep_until(ggml_tensor& input, ggml_tensor& last);

}  // namespace moefuse::llama
