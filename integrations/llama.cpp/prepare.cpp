#include "prepare.h"

#include <ggml-impl.h>

#include <algorithm>
#include <utility>

namespace moefuse::llama {
namespace {

// A product with a factor for each row.
bool scales_rows(const ggml_tensor& node) {
  if (node.op != GGML_OP_MUL || node.view_src != nullptr) return false;
  const ggml_tensor& factors = *node.src[1];
  return factors.ne[0] == 1 && ggml_nelements(&factors) == ggml_nrows(&node) &&
         factors.type == GGML_TYPE_F32 && ggml_is_contiguous(&factors);
}

}  // namespace

void fold_expert_scales(ggml_cgraph& part) {
  for (int i = 0; i + 1 < part.n_nodes; ++i) {
    // As neighbours, they both come after the weights.
    ggml_tensor& scaled = *part.nodes[i];
    ggml_tensor& weighted = *part.nodes[i + 1];
    if (!scales_rows(scaled) || !scales_rows(weighted) || weighted.src[0] != &scaled ||
        scaled.src[0]->op != GGML_OP_MUL_MAT_ID || scaled.data != nullptr ||
        !ggml_node_has_n_uses(&part, i, 1)) {
      continue;
    }
    std::swap(scaled.src[0], weighted.src[1]);
    std::swap(weighted.src[0], weighted.src[1]);
    std::ranges::copy(scaled.src[1]->ne, scaled.ne);
    std::ranges::copy(scaled.src[1]->nb, scaled.nb);
  }
}

std::vector<ggml_tensor*> group_inputs(const ggml_cgraph& part) {
  std::vector<ggml_tensor*> inputs;
  for (ggml_tensor* node : std::span(part.nodes, part.n_nodes)) {
    if (node->op == GGML_OP_MUL_MAT && node != part.nodes[part.n_nodes - 1]) inputs.push_back(node);
    if (node->op == GGML_OP_MUL_MAT_ID && node->src[1]->op == GGML_OP_RESHAPE) {
      inputs.insert(inputs.end(), {node->src[1], node->src[2]});
    }
    if (scales_rows(*node) && node->ne[0] > 1) inputs.push_back(node->src[1]);
  }
  return inputs;
}

// With no place left the input may be overwritten, and the planner then declines its group.
void keep_until(ggml_tensor& input, ggml_tensor& last) {
  for (ggml_tensor*& source : std::span(last.src).subspan(kMaxOperands)) {
    if (source == nullptr) source = &input;
    if (source == &input) return;
  }
}

}  // namespace moefuse::llama
