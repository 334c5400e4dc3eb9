// One attempt to read a pattern backwards from its last node.
//
// Reshapes keep the order of the elements, so a pattern looks straight through them. What it checks
// is each op's own axis, which makes it blind to T. An "edge" is an input as its reader names it,
// before any reshape or cast has been looked through.
#pragma once

#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/shapes.h"
#include "moefuse/graph.h"

namespace moefuse::graph {

// The bound on a clamp's open side.
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

class Match {
 public:
  // The graph must be well formed.
  explicit Match(std::span<const Node> nodes);

  void restart(Pattern pattern);

  const Node& node(int index) const { return nodes_[index]; }
  bool is(int index, Op op) const { return nodes_[index].op == op; }
  const Dims& shape(int index) const { return nodes_[index].value.shape; }
  int edge(int reader, int which) const { return nodes_[reader].inputs[which]; }
  bool has_edge(int reader, int which) const { return which < std::ssize(nodes_[reader].inputs); }

  // Behind reshapes, copies and casts. A group computes in FP32 and skips the roundings inside it.
  int origin(int edge) const { return behind_[edge].origin; }
  int input(int reader, int which) const { return origin(edge(reader, which)); }
  // Behind reshapes and exact casts alone: what a group may read in place of `edge`.
  int source(int edge) const { return behind_[edge].source; }
  // If `reader` is a `binary` op: the first of its inputs whose origin is an `op`.
  std::optional<int> side_with(int reader, Op binary, Op op) const;

  // The first input, around the node's axis.
  Split split(int index) const { return split_at(shape(edge(index, 0)), nodes_[index].axis); }
  bool is_along_rows(int index, std::int64_t width) const;
  // Neither of its two inputs is broadcast.
  bool is_elementwise(int index) const;
  // One input has the node's shape, and input `which` has one value for each of its rows.
  bool is_row_wise(int index, int which) const;
  // One input has the node's shape, and input `which` is one row of `width` for all.
  bool is_column_wise(int index, int which, std::int64_t width) const;

  // Makes a node part of the pattern, and returns it.
  const Node& keep(int index) {
    kept_.push_back(index);
    return nodes_[index];
  }
  // Goes on either way, since only a chain that turns out to be the pattern is a near miss.
  void require(bool holds, Rule rule, int index, std::string_view expected) {
    if (!holds) decline_for_lack(rule, index, expected);
  }
  void decline(Rule rule, int index, std::string reason);
  void read(std::string_view role, int index, const Dims& shape);
  void write(std::string_view role, int index, const Dims& shape);

  std::span<const Node> nodes() const { return nodes_; }
  const std::vector<int>& kept() const { return kept_; }
  const std::optional<NearMiss>& miss() const { return miss_; }

  Group group;
  // A node that all attempts on one chain share, so that the chain is declined once.
  int anchor = 0;

 private:
  struct Behind {
    int origin;
    int source;
  };

  void decline_for_lack(Rule rule, int index, std::string_view expected);
  Operand bind(std::string_view role, int index, const Dims& shape);

  std::span<const Node> nodes_;
  std::vector<Behind> behind_;
  std::vector<int> kept_;
  std::optional<NearMiss> miss_;
};

}  // namespace moefuse::graph
