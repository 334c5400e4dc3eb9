#include "graph/legality.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "core/argument.h"

namespace moefuse::graph {
namespace {

bool has_node(const std::vector<Operand>& operands, int node) {
  return std::ranges::find(operands, node, &Operand::node) != operands.end();
}

bool writes_memory(Op op) {
  return op != Op::kInput && op != Op::kReshape && op != Op::kSlice && op != Op::kExpand;
}

// The experts copy x on the way in, and the activation reads each element before it writes it.
bool may_run_in_place(const Group& group, const Operand& input, const Operand& output) {
  return (input.role == "x" || group.pattern == Pattern::kActivation) &&
         same_view(input.view, output.view);
}

void check_own_writes(Match& match) {
  const Group& group = match.group;
  const auto check_apart = [&](const Operand& output, const Operand& other) {
    if (!may_overlap(output.view, other.view) || may_run_in_place(group, other, output)) return;
    match.decline(Rule::kOverlap, output.node,
                  fmt::format("{}: expected memory apart from {}", output.role, other.role));
  };
  for (const Operand& output : group.outputs) {
    for (const Operand& input : group.inputs) check_apart(output, input);
  }
  if (group.outputs.size() == 2) check_apart(group.outputs[1], group.outputs[0]);
}

}  // namespace

Legality::Legality(std::vector<int> readers)
    : readers_(std::move(readers)),
      membership_(readers_.size()),
      is_input_(readers_.size()),
      readers_inside_(readers_.size()) {}

void Legality::check(Match& match) {
  for (const Operand& input : match.group.inputs) is_input_[input.node] = 1;
  collect(match);
  check_readers(match);
  if (!match.miss()) check_order(match);
  if (!match.miss()) check_own_writes(match);
  if (!match.miss()) check_host_writes(match);
  for (const int index : candidates_) membership_[index] = Membership::kOutside;
  for (const Operand& input : match.group.inputs) is_input_[input.node] = 0;
}

void Legality::collect(const Match& match) {
  candidates_.clear();
  const auto add = [&](int index, Membership membership) {
    if (membership_[index] != Membership::kOutside) return;
    membership_[index] = membership;
    readers_inside_[index] = 0;
    candidates_.push_back(index);
  };
  for (const int index : match.kept()) add(index, Membership::kKept);
  for (const int index : match.kept()) {
    for (int at : match.node(index).inputs) {
      const int origin = match.origin(at);
      if (origin == at) continue;
      const int stop = membership_[origin] == Membership::kKept ? origin : match.source(at);
      for (; at != stop && is_input_[at] == 0; at = match.edge(at, 0)) {
        add(at, Membership::kPassed);
      }
    }
  }
  sort_candidates();
}

// Most groups fill their stretch of the graph, and a walk along it is several times faster.
void Legality::sort_candidates() {
  const auto [first, last] = std::ranges::minmax(candidates_);
  if (last - first > 4 * std::ssize(candidates_)) {
    std::ranges::sort(candidates_, std::greater<>());
    return;
  }
  auto next = candidates_.begin();
  for (int index = last; index >= first; --index) {
    if (membership_[index] != Membership::kOutside) *next++ = index;
  }
}

// From the last node back. A reshape or cast that others need stays with the host, and so becomes
// an outside reader of what it reads.
void Legality::check_readers(Match& match) {
  Group& group = match.group;
  for (const int index : candidates_) {
    const Node& node = match.node(index);
    // The whole layer could find its own weights or x among its inner values.
    match.require(is_input_[index] == 0, Rule::kEdge, index, "an operand from outside the group");
    const bool is_needed = node.is_output || readers_inside_[index] < readers_[index];
    if (is_needed && membership_[index] == Membership::kPassed) {
      membership_[index] = Membership::kOutside;
      continue;
    }
    if (is_needed && !has_node(group.outputs, index)) {
      match.decline(node.is_output ? Rule::kGraphOutput : Rule::kOutsideReader, index,
                    node.is_output ? "an inner value is an output of the graph"
                                   : "an inner value has a reader outside the group");
    }
    for (const int input : node.inputs) ++readers_inside_[input];
    group.nodes.push_back(index);
  }
  std::ranges::reverse(group.nodes);
}

// A group runs in its last node's place, unless the host reads the ids sooner. It can then run in
// theirs, since the ranking has read every input, but the weights' memory may still be in use.
void Legality::check_order(Match& match) const {
  Group& group = match.group;
  const int early = group.outputs.front().node;
  group.position = group.nodes.back();
  for (int index = early + 1; index < group.nodes.back(); ++index) {
    const std::vector<int>& inputs = match.node(index).inputs;
    if (membership_[index] != Membership::kOutside ||
        std::ranges::find(inputs, early) == inputs.end()) {
      continue;
    }
    match.require(group.outputs.back().view.data == nullptr, Rule::kOrder, index,
                  "the ids to be read after the weights are complete");
    group.position = early;
    return;
  }
}

// An allocator may reuse an input's memory once its last reader has had its turn.
void Legality::check_host_writes(Match& match) const {
  const Group& group = match.group;
  if (group.outputs.back().view.data == nullptr) return;
  // A cast that stays with the host may have been that last reader.
  const auto first = std::ranges::find_if(candidates_.rbegin(), candidates_.rend(), [&](int index) {
    return membership_[index] != Membership::kOutside || match.is(index, Op::kCopy);
  });
  for (int index = *first; index < group.position; ++index) {
    const Node& node = match.node(index);
    if (membership_[index] != Membership::kOutside || !writes_memory(node.op)) continue;
    for (const Operand& input : group.inputs) {
      if (input.node >= index || !may_overlap(node.value, input.view)) continue;
      return match.decline(Rule::kOverlap, index,
                           fmt::format("it overwrites {} before the group runs", input.role));
    }
  }
}

}  // namespace moefuse::graph
