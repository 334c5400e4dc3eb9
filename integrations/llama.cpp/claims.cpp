// ggml shows one node at a time, and never its readers. But each node of an MoE chain descends, by
// first inputs, from the router's product or from an expert's.
#include "claims.h"

#include <fmt/core.h>
#include <ggml-backend.h>

#include <algorithm>
#include <string_view>

#include "backend.h"
#include "moefuse/spec.h"
#include "tensors.h"

namespace moefuse::llama {
namespace {

// From here up, ggml's GPU back ends copy host weights over and run the product themselves.
constexpr std::int64_t kSmallestOffloadedBatch = 32;
constexpr std::int64_t kWidthMultiple = 32;

bool is_float(ggml_type type) {
  return type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_BF16;
}

bool is_model_weight(const ggml_tensor& tensor) {
  return tensor.buffer != nullptr &&
         ggml_backend_buffer_get_usage(tensor.buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

// Weights that were forced on us are claimed too. ggml runs them, and the user gets to hear of it.
bool is_expert_product(const ggml_tensor& node) {
  const ggml_tensor& weights = *node.src[0];
  return (!why_not_experts(weights) || is_our_weight(weights)) &&
         node.src[1]->type == GGML_TYPE_F32 && !goes_to_a_gpu(weights, node.ne[2]);
}

bool is_router_product(const ggml_tensor& node) {
  return is_router(*node.src[0]) && node.src[1]->type == GGML_TYPE_F32 &&
         !goes_to_a_gpu(*node.src[0], node.ne[1]);
}

// A factor for each expert, repeated for each token. Left to ggml, it would cut the layer in two.
bool repeats_expert_scales(const ggml_tensor& node) {
  const ggml_tensor* scales = node.src[0]->view_src;
  return scales != nullptr && std::string_view(scales->name).ends_with("down_exps.scale") &&
         scales->type == GGML_TYPE_F32 && !goes_to_a_gpu(*scales, node.ne[2]);
}

bool is_link(const ggml_tensor& node) {
  switch (node.op) {
    case GGML_OP_ADD:
      // A bias or a slot, and not the residual.
      return node.src[1]->op == GGML_OP_NONE || node.src[1]->op == GGML_OP_VIEW;
    case GGML_OP_SOFT_MAX:
      return node.src[1] == nullptr;
    case GGML_OP_UNARY: {
      const ggml_unary_op op = ggml_get_unary_op(&node);
      return op == GGML_UNARY_OP_SIGMOID || op == GGML_UNARY_OP_SILU || op == GGML_UNARY_OP_RELU ||
             op == GGML_UNARY_OP_SOFTPLUS;
    }
    case GGML_OP_ADD_ID:
    case GGML_OP_ARGSORT:
    case GGML_OP_CLAMP:
    case GGML_OP_CONT:
    case GGML_OP_DIV:
    case GGML_OP_FILL:
    case GGML_OP_GET_ROWS:
    case GGML_OP_GLU:
    case GGML_OP_MUL:
    case GGML_OP_SCALE:
    case GGML_OP_SET_ROWS:
    case GGML_OP_SQR:
    case GGML_OP_SQRT:
    case GGML_OP_SUM_ROWS:
      return true;
    default:
      return false;
  }
}

bool has_plain_types(const ggml_tensor& node) {
  const auto is_plain = [](const ggml_tensor* tensor) {
    return tensor == nullptr || tensor->type == GGML_TYPE_F32 || tensor->type == GGML_TYPE_I32;
  };
  return is_plain(&node) && std::ranges::all_of(node.src, is_plain);
}

// Whether an input is a weight or a cache, which have their memory before the graph does.
bool reads_placed_memory(const ggml_tensor& node) {
  return std::ranges::any_of(node.src, [](const ggml_tensor* input) {
    return input != nullptr &&
           (input->view_src != nullptr ? input->view_src : input)->buffer != nullptr;
  });
}

}  // namespace

bool is_in_our_memory(const ggml_tensor& tensor) {
  return tensor.buffer != nullptr &&
         std::string_view(ggml_backend_buffer_name(tensor.buffer)) == kName;
}

bool is_our_weight(const ggml_tensor& tensor) {
  return is_model_weight(tensor) && is_in_our_memory(tensor);
}

// The loader's probe has 512 tokens too, but its weights are not yet a model's.
bool goes_to_a_gpu(const ggml_tensor& weights, std::int64_t tokens) {
  return tokens >= kSmallestOffloadedBatch && is_model_weight(weights) &&
         (ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) != nullptr ||
          ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU) != nullptr);
}

std::optional<std::string> why_not_experts(const ggml_tensor& weights) {
  if (!is_float(weights.type) && !is_gguf(dtype_of(weights.type).value_or(DType::kF32))) {
    return fmt::format("the type {}", ggml_type_name(weights.type));
  }
  if (weights.ne[0] % kWidthMultiple != 0 || weights.ne[1] % kWidthMultiple != 0) {
    return fmt::format("a width that is no multiple of {}", kWidthMultiple);
  }
  if (weights.ne[2] > kMaxExperts) return fmt::format("more than {} experts", kMaxExperts);
  return std::nullopt;
}

// Only the name that GGUF gives it tells it from attention's weights.
bool is_router(const ggml_tensor& weights) {
  return std::string_view(weights.name).ends_with("ffn_gate_inp.weight") && is_float(weights.type);
}

bool is_view(const ggml_tensor& node) {
  return node.op == GGML_OP_RESHAPE || node.op == GGML_OP_VIEW || node.op == GGML_OP_PERMUTE ||
         node.op == GGML_OP_TRANSPOSE;
}

bool claims(const ggml_tensor& node) {
  if (node.op == GGML_OP_NONE || is_view(node)) return true;
  const ggml_tensor* last_link = &node;
  for (const ggml_tensor* at = &node; at->op != GGML_OP_NONE; at = at->src[0]) {
    if (at->op == GGML_OP_MUL_MAT_ID) return is_expert_product(*at);
    if (at->op == GGML_OP_MUL_MAT) return is_router_product(*at);
    if (at->op == GGML_OP_REPEAT) return repeats_expert_scales(*at);
    if (is_view(*at)) continue;
    if (!is_link(*at) || !has_plain_types(*at)) return false;
    last_link = at;
  }
  // A chain may also start at an input of the graph, such as logits.
  return !reads_placed_memory(*last_link);
}

}  // namespace moefuse::llama
