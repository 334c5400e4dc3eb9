// Finds the MoE chains in a host's graph, and runs each as one operation. docs/graphs.md has the
// grammar and the rules.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "moefuse/spec.h"
#include "moefuse/tensor.h"

namespace moefuse::graph {

/// What a node computes from its inputs, which are listed in order. Indices are always in range.
enum class Op : std::uint8_t {
  kInput,       ///< (): a weight, or a value from outside the graph
  kOther,       ///< (...): anything else, which is never fused
  kReshape,     ///< (a): a view of the same elements in the same order
  kSlice,       ///< (a): a view of `count` entries from `start` along `axis`
  kExpand,      ///< (a): a view that repeats axes of size 1
  kCopy,        ///< (a): a copy, in the node's dtype
  kFill,        ///< () or (a): `offset` everywhere
  kAdd,         ///< (a, b), with broadcasting
  kMul,         ///< (a, b), with broadcasting
  kDiv,         ///< (a, b), with broadcasting
  kAffine,      ///< (a): `factor * a + offset`
  kClamp,       ///< (a): between `lower` and `upper`
  kSigmoid,     ///< (a)
  kSilu,        ///< (a)
  kSoftplus,    ///< (a): `log(1 + exp(factor * a)) / factor`, or `a` itself above `upper`
  kSqrt,        ///< (a)
  kSoftmax,     ///< (a) or (a, mask): of `factor * a + mask` along `axis`
  kSwiGlu,      ///< (gate, up): `Activation` with alpha `factor`, up_bias `offset`, clamp `upper`
  kSum,         ///< (a): along `axis`
  kTopK,        ///< (a): the indices of the `count` largest along `axis`, best first
  kGather,      ///< (a, indices): entries of `axis`. Each index of the axes before it has its own
  kScatter,     ///< (a, indices) or (a, indices, b): `a` with those entries set to `offset` or `b`
  kIsZero,      ///< (a)
  kMaskedFill,  ///< (a, mask): `offset` where the mask is set, and `a` elsewhere
  kLinear,      ///< (x, weight [N, K]) or (x, weight, bias [N])
  kMatVec,      ///< (matrices [S, N, K], vectors [S, K, 1])
  kMatMulId,    ///< (weights [E, N, K], x [T, 1 or k, K], ids [T, k]), then FP8's block scales
  kAddId,       ///< (a [T, k, N], biases [E, N], ids [T, k])
  kGeGlu,       ///< (gate, up): `gelu(gate) * up`, with the exact GELU
  kGeGluTanh,   ///< (gate, up): the same with GELU's tanh approximation
  kRelu,        ///< (a)
  kSquare,      ///< (a)
};

/// One value of the host's graph. A graph is its nodes in the order in which they would run.
struct Node {
  Op op = Op::kOther;
  /// Positions of earlier nodes.
  std::vector<int> inputs = {};
  /// The slowest axis is first, and extra leading axes of size 1 do no harm. `data` is null where
  /// the address is not known.
  Tensor value = {};
  /// The dtype is one that `DType` lacks, such as bool. `value.dtype` should be at least as wide.
  bool is_opaque = false;
  /// Something beyond these nodes reads the value.
  bool is_output = false;
  /// Of the first input. -1 is the last.
  int axis = -1;
  std::int64_t start = 0;
  std::int64_t count = 0;
  float factor = 1.0F;
  float offset = 0.0F;
  float lower = -std::numeric_limits<float>::infinity();
  float upper = std::numeric_limits<float>::infinity();
  /// For messages.
  std::string name = {};
};

enum class Pattern : std::uint8_t { kLayer, kExperts, kRouting, kActivation, kReduce };
inline constexpr std::array kPatterns = {Pattern::kLayer, Pattern::kExperts, Pattern::kRouting,
                                         Pattern::kActivation, Pattern::kReduce};

/// "layer", "experts", "routing", "activation" or "reduce".
std::string to_string(Pattern pattern);

/// A node that a group reads or writes.
struct Operand {
  /// The library's name for the argument, such as "x", "ids" or "down_bias".
  std::string_view role = {};
  int node = 0;
  /// The node's value in the shape that the library takes, such as [T, H].
  Tensor view = {};
};

/// Nodes that run as one operation.
struct Group {
  Pattern pattern = Pattern::kLayer;
  /// In rising order. Nodes of the host's may lie between them.
  std::vector<int> nodes = {};
  /// The one of `nodes` in whose place the operation runs.
  int position = 0;
  std::vector<Operand> inputs = {};
  std::vector<Operand> outputs = {};
  Routing routing = {};
  Activation activation = {};

  /// The view of the input or output with this role.
  std::optional<Tensor> find(std::string_view role) const;
};

enum class Rule : std::uint8_t {
  kEdge,           ///< a node reads another value, or broadcasts otherwise, than the pattern's
  kConstant,       ///< a factor, bound or axis that no spec expresses
  kGraphOutput,    ///< an inner value is an output of the graph
  kOutsideReader,  ///< an inner value has a reader outside the group
  kOrder,          ///< the ids are read before the weights may be written
  kOverlap,        ///< the group's inputs would be overwritten before it has read them
  kLayout,         ///< an operand's strides do not give it rows
  kUnsupported,    ///< the back end cannot run it
};

/// A chain that came close to a pattern.
struct NearMiss {
  Pattern pattern = Pattern::kLayer;
  Rule rule = Rule::kEdge;
  int node = 0;
  std::string reason = {};
};

struct Plan {
  int num_nodes = 0;
  /// By their first nodes. A node that is in none stays with the host.
  std::vector<Group> groups = {};
  std::vector<NearMiss> declined = {};
};

struct PlanOptions {
  /// The host runs the groups itself, and converts the selection bias, and the ids and weights that
  /// routing writes, from and to the graph's dtypes.
  bool host_converts = false;
  /// For a host with kernels of its own: why it cannot run a group, if it cannot. This replaces the
  /// question to the library's back end.
  std::function<std::optional<std::string>(const Group&)> why_unsupported = {};
};

inline constexpr int kMaxNodes = 1 << 24;

/// Throws `ArgumentError` for more than `kMaxNodes`, and naming the node, for a malformed graph.
Plan make_plan(std::span<const Node> nodes, const PlanOptions& options = {});

/// A line for each group, and one with the reason for each near miss.
std::string explain(std::span<const Node> nodes, const Plan& plan);

struct Count {
  std::int64_t fused = 0;
  std::int64_t declined = 0;
};

/// Over all the plans that this process has made.
Count fusion_count(Pattern pattern);

inline constexpr int kMaxBuffers = 9;

/// Cuts the nodes into 1 to `kMaxBuffers` command buffers: a short one, then even ones, with no cut
/// inside a group. Buffer i has the nodes from entry i up to entry i + 1, and may be empty.
std::vector<int> buffer_boundaries(const Plan& plan, int num_buffers);

/// One thing to encode: a group, or where that is null, a node of the host's.
struct Step {
  int node = 0;
  const Group* group = nullptr;
};

/// The work of the nodes in `[begin, end)`. A group that reaches outside them is not fused.
std::vector<Step> steps(const Plan& plan, int begin, int end);

/// A plan, encoded on one thread for each buffer and run in order.
class CommandBuffers {
 public:
  /// Runs a node that is not fused, inputs and views included. On the CPU it is called in order, on
  /// the caller's thread, in every run. On a GPU it is called once, on the buffer's thread, and
  /// queues its work on a stream that is being captured.
  using Host = std::function<void(int node, Stream stream)>;

  /// Encodes the buffers and runs them once. On a GPU each is a CUDA graph, which is launched on
  /// `stream` while later ones are still being recorded. Every operand needs its address.
  CommandBuffers(const Plan& plan, std::span<const int> boundaries, const Host& host,
                 Device device = {}, Stream stream = {});

  /// Runs them again, on the same memory and stream.
  void replay() const;

 private:
  std::vector<std::function<void()>> buffers_;
};

}  // namespace moefuse::graph
