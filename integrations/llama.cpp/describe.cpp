#include "describe.h"

#include <ggml-impl.h>

#include <algorithm>
#include <span>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "claims.h"
#include "prepare.h"
#include "tensors.h"

namespace moefuse::llama {
namespace {

using graph::Node;
using graph::Op;

// Above this, ggml's softplus returns its input.
constexpr float kSoftplusThreshold = 20.0F;

float parameter(const ggml_tensor& tensor, int index) {
  return ggml_get_op_params_f32(&tensor, index);
}

// The size and stride of each axis that is stepped along.
std::vector<std::pair<std::int64_t, std::size_t>> steps_of(const ggml_tensor& tensor) {
  std::vector<std::pair<std::int64_t, std::size_t>> steps;
  for (int axis = 0; axis < GGML_MAX_DIMS; ++axis) {
    if (tensor.ne[axis] != 1) steps.emplace_back(tensor.ne[axis], tensor.nb[axis]);
  }
  return steps;
}

// A view gives an offset and strides. It is a slice if they narrow one axis and keep the others.
Node as_slice(const ggml_tensor& view) {
  const ggml_tensor& whole = *view.src[0];
  const auto offset = static_cast<std::int64_t>(view.view_offs - whole.view_offs);
  // A view of everything fits any axis: it is all of a sort's columns, or the only slot.
  const int likeliest = whole.op == GGML_OP_ARGSORT ? 0 : 1;
  for (const int axis : {likeliest, 1 - likeliest}) {
    const auto stride = static_cast<std::int64_t>(whole.nb[axis]);
    if (stride == 0 || offset % stride != 0) continue;
    ggml_tensor part = whole;
    part.ne[axis] = ggml_nelements(&view) / (ggml_nelements(&whole) / whole.ne[axis]);
    if (steps_of(part) == steps_of(view) && offset / stride + part.ne[axis] <= whole.ne[axis]) {
      return {.op = Op::kSlice,
              .inputs = {0},
              .axis = -1 - axis,
              .start = offset / stride,
              .count = part.ne[axis]};
    }
  }
  return {};
}

Node as_unary(const ggml_tensor& tensor) {
  switch (ggml_get_unary_op(&tensor)) {
    case GGML_UNARY_OP_SIGMOID:
      return {.op = Op::kSigmoid, .inputs = {0}};
    case GGML_UNARY_OP_SILU:
      return {.op = Op::kSilu, .inputs = {0}};
    case GGML_UNARY_OP_RELU:
      return {.op = Op::kRelu, .inputs = {0}};
    case GGML_UNARY_OP_SOFTPLUS:
      return {.op = Op::kSoftplus, .inputs = {0}, .upper = kSoftplusThreshold};
    default:
      return {};
  }
}

Node as_glu(const ggml_tensor& tensor) {
  if (tensor.src[1] == nullptr) return {};
  // By name, since older releases lack it.
  if (std::string_view(ggml_op_desc(&tensor)) == "SWIGLU_CLAMP") {
    return {.op = Op::kSwiGlu, .inputs = {0, 1}, .upper = parameter(tensor, 3)};
  }
  switch (ggml_get_glu_op(&tensor)) {
    case GGML_GLU_OP_GEGLU:
      return {.op = Op::kGeGluTanh, .inputs = {0, 1}};
    case GGML_GLU_OP_GEGLU_ERF:
      return {.op = Op::kGeGlu, .inputs = {0, 1}};
    case GGML_GLU_OP_SWIGLU:
      return {.op = Op::kSwiGlu, .inputs = {0, 1}};
    case GGML_GLU_OP_SWIGLU_OAI:
      return {.op = Op::kSwiGlu,
              .inputs = {0, 1},
              .factor = parameter(tensor, 2),
              .offset = 1.0F,
              .upper = parameter(tensor, 3)};
    default:
      return {};
  }
}

// The op and its constants. `inputs` has positions in the tensor's own list of sources.
Node translate(const ggml_tensor& tensor) {
  switch (tensor.op) {
    case GGML_OP_RESHAPE:
      return {.op = Op::kReshape, .inputs = {0}};
    case GGML_OP_VIEW:
      return ggml_is_quantized(tensor.type) ? Node{} : as_slice(tensor);
    case GGML_OP_CONT:
      return {.op = Op::kCopy, .inputs = {0}};
    case GGML_OP_FILL:
      return {.op = Op::kFill, .inputs = {0}, .offset = parameter(tensor, 0)};
    case GGML_OP_ADD:
      return {.op = Op::kAdd, .inputs = {0, 1}};
    case GGML_OP_MUL:
      return {.op = Op::kMul, .inputs = {0, 1}};
    case GGML_OP_DIV:
      return {.op = Op::kDiv, .inputs = {0, 1}};
    case GGML_OP_SCALE:
      return {.op = Op::kAffine,
              .inputs = {0},
              .factor = parameter(tensor, 0),
              .offset = parameter(tensor, 1)};
    case GGML_OP_CLAMP:
      return {.op = Op::kClamp,
              .inputs = {0},
              .lower = parameter(tensor, 0),
              .upper = parameter(tensor, 1)};
    case GGML_OP_UNARY:
      return as_unary(tensor);
    case GGML_OP_GLU:
      return as_glu(tensor);
    case GGML_OP_SQR:
      return {.op = Op::kSquare, .inputs = {0}};
    case GGML_OP_SQRT:
      return {.op = Op::kSqrt, .inputs = {0}};
    case GGML_OP_SUM_ROWS:
      return {.op = Op::kSum, .inputs = {0}};
    case GGML_OP_SOFT_MAX:
      if (tensor.src[1] != nullptr || tensor.src[2] != nullptr) return {};
      return {.op = Op::kSoftmax, .inputs = {0}, .factor = parameter(tensor, 0)};
    case GGML_OP_ARGSORT:
      if (ggml_get_op_params_i32(&tensor, 0) != GGML_SORT_ORDER_DESC) return {};
      return {.op = Op::kTopK, .inputs = {0}, .count = tensor.ne[0]};
    case GGML_OP_GET_ROWS:
      return {.op = Op::kGather, .inputs = {0, 1}, .axis = -2};
    case GGML_OP_SET_ROWS:
      return {.op = Op::kScatter, .inputs = {2, 1, 0}, .axis = -2};
    case GGML_OP_MUL_MAT:
      return ggml_is_matrix(tensor.src[0]) ? Node{.op = Op::kLinear, .inputs = {1, 0}} : Node{};
    case GGML_OP_MUL_MAT_ID:
      return {.op = Op::kMatMulId, .inputs = {0, 1, 2}};
    case GGML_OP_ADD_ID:
      return {.op = Op::kAddId, .inputs = {0, 1, 2}};
    default:
      return {};
  }
}

class Description {
 public:
  explicit Description(const ggml_cgraph& source) {
    const std::span<const ggml_tensor* const> tensors(source.nodes, source.n_nodes);
    for (const ggml_tensor* tensor : tensors) positions_[tensor] = -1;
    // The planner takes a node to be live from its place on, so inputs go before all else.
    for (const ggml_tensor* tensor : tensors) {
      for (const ggml_tensor* input : operands(*tensor)) {
        if (input == nullptr) continue;
        ++readers_[input];
        if (!positions_.contains(input)) add(*input, {.op = Op::kInput});
      }
    }
    for (int i = 0; i < source.n_nodes; ++i) {
      const ggml_tensor& tensor = *tensors[i];
      Node node = with_inputs(tensor, may_fuse(tensor) ? translate(tensor) : Node{});
      node.is_output = (tensor.flags & GGML_TENSOR_FLAG_OUTPUT) != 0 ||
                       ggml_node_get_use_count(&source, i) > readers_[&tensor];
      add(tensor, std::move(node));
    }
  }

  std::vector<Node> take() && { return std::move(nodes_); }

 private:
  bool may_fuse(const ggml_tensor& tensor) const {
    const auto is_ordinary = [](const ggml_tensor* value) {
      return value == nullptr || (dtype_of(value->type) && !ggml_is_empty(value));
    };
    // A group leaves its inner values unwritten, and the host may count on a write in place.
    const ggml_tensor* target = is_view(tensor) ? nullptr : tensor.view_src;
    const auto found = positions_.find(target);
    const bool updates_an_input =
        target != nullptr && (found == positions_.end() || nodes_[found->second].op == Op::kInput);
    return (tensor.flags & GGML_TENSOR_FLAG_COMPUTE) != 0 && !updates_an_input &&
           is_ordinary(&tensor) && std::ranges::all_of(operands(tensor), is_ordinary);
  }

  Node with_inputs(const ggml_tensor& tensor, Node node) const {
    for (int i = 0; node.op == Op::kOther && i < kMaxOperands; ++i) {
      if (tensor.src[i] != nullptr) node.inputs.push_back(i);
    }
    for (int& input : node.inputs) input = positions_.at(tensor.src[input]);
    return node;
  }

  void add(const ggml_tensor& tensor, Node node) {
    node.value = view_of(tensor);
    node.is_opaque = !dtype_of(tensor.type);
    node.name = tensor.name;
    positions_[&tensor] = static_cast<int>(nodes_.size());
    nodes_.push_back(std::move(node));
  }

  std::vector<Node> nodes_;
  std::unordered_map<const ggml_tensor*, int> positions_;
  std::unordered_map<const ggml_tensor*, int> readers_;
};

}  // namespace

std::vector<graph::Node> describe(const ggml_cgraph& source) { return Description(source).take(); }

bool is_known_op(const ggml_tensor& tensor) { return translate(tensor).op != Op::kOther; }

}  // namespace moefuse::llama
