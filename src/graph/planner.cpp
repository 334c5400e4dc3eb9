// Walks the graph from its end, so that a chain is met at its longest before its parts are.
#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <utility>

#include "cuda/launch/target.h"
#include "cuda/runtime/device.h"
#include "graph/grammar.h"
#include "graph/legality.h"
#include "graph/operations.h"
#include "graph/well_formed.h"

namespace moefuse::graph {
namespace {

struct Counter {
  std::atomic<std::int64_t> fused;
  std::atomic<std::int64_t> declined;
};

Counter& counter(Pattern pattern) {
  static std::array<Counter, kPatterns.size()> counters;
  return counters.at(static_cast<std::size_t>(pattern));
}

unsigned bit_of(Pattern pattern) { return 1U << static_cast<unsigned>(pattern); }

class Planner {
 public:
  Planner(std::span<const Node> nodes, const PlanOptions& options)
      : options_(options),
        legality_(check_and_count_readers(nodes)),
        match_(nodes),
        is_fused_(nodes.size()),
        declined_patterns_(nodes.size()),
        plan_{.num_nodes = static_cast<int>(nodes.size())} {}

  Plan run() && {
    for (int last = plan_.num_nodes - 1; last >= 0; --last) {
      if (!is_fused_[last]) fuse_longest(last);
    }
    std::ranges::sort(plan_.groups, {}, [](const Group& group) { return group.nodes[0]; });
    std::ranges::stable_sort(plan_.declined, {}, &NearMiss::node);
    return std::move(plan_);
  }

 private:
  using Matcher = bool (*)(Match&, int);

  void fuse_longest(int last) {
    switch (match_.node(last).op) {
      case Op::kAdd:
      case Op::kSum:
      case Op::kCopy:
        return fuse_sum(last);
      case Op::kMul:
      case Op::kSwiGlu:
        if (fuse(Pattern::kActivation, match_activation, last)) return;
        fuse(Pattern::kActivation, match_bare_activation, last);
        return;
      case Op::kAffine:
      case Op::kDiv:
      case Op::kGather:
      case Op::kSigmoid:
      case Op::kSoftmax:
      case Op::kSqrt:
        fuse(Pattern::kRouting, match_routing, last);
        return;
      default:
        return;
    }
  }

  // A longer pattern without the final cast beats a shorter one with it. A lone slice needs its
  // copy, since it is only a view.
  void fuse_sum(int last) {
    // A partial sum of a chain that was declined ends nothing.
    if (was_declined(last, Pattern::kReduce)) return;
    const int uncast = match_.origin(last);
    const bool cast_is_optional = uncast != last && !match_.is(uncast, Op::kSlice);
    constexpr std::array<std::pair<Pattern, Matcher>, 3> kLongestFirst = {
        {{Pattern::kLayer, match_layer},
         {Pattern::kExperts, match_experts},
         {Pattern::kReduce, match_reduce}}};
    for (const auto& [pattern, matcher] : kLongestFirst) {
      if (fuse(pattern, matcher, last)) return;
      if (cast_is_optional && fuse(pattern, matcher, uncast)) return;
    }
  }

  bool fuse(Pattern pattern, Matcher matcher, int last) {
    match_.restart(pattern);
    if (!matcher(match_, last)) return false;
    if (std::ranges::any_of(match_.kept(), [&](int index) { return is_fused_[index]; })) {
      return false;
    }
    if (!match_.miss()) legality_.check(match_);
    if (!match_.miss()) {
      if (auto reason = ask_back_end(match_.group)) {
        match_.decline(Rule::kUnsupported, last, *std::move(reason));
      }
    }
    if (match_.miss()) {
      record_miss();
      return false;
    }
    for (const int index : match_.group.nodes) is_fused_[index] = 1;
    plan_.groups.push_back(match_.group);
    return true;
  }

  // The first reason is that of the longest attempt. Its parts are not near misses of their own,
  // though a group limit has rankings that look like routers.
  void record_miss() {
    const Pattern pattern = match_.group.pattern;
    if (was_declined(match_.anchor, pattern)) return;
    for (const int index : match_.kept()) declined_patterns_[index] |= bit_of(pattern);
    plan_.declined.push_back(*match_.miss());
  }

  bool was_declined(int index, Pattern pattern) const {
    return (declined_patterns_[index] & bit_of(pattern)) != 0;
  }

  std::optional<std::string> ask_back_end(const Group& group) {
    if (options_.why_unsupported) return options_.why_unsupported(group);
    if (auto reason = why_unsupported(group, options_.host_converts)) return reason;
    const Device device = group.outputs[0].view.device;
    if (device.kind == DeviceKind::kCpu) return std::nullopt;
    const auto [entry, is_new] = gpu_faults_.try_emplace(device.index);
    if (is_new) entry->second = cuda::why_unavailable(device.index);
    return entry->second;
  }

  const PlanOptions& options_;
  Legality legality_;
  Match match_;
  std::vector<std::uint8_t> is_fused_;
  // For each node, a bit for each pattern.
  std::vector<std::uint8_t> declined_patterns_;
  std::map<int, std::optional<std::string>> gpu_faults_;
  Plan plan_;
};

}  // namespace

Plan make_plan(std::span<const Node> nodes, const PlanOptions& options) {
  Plan plan = Planner(nodes, options).run();
  for (const Group& group : plan.groups) ++counter(group.pattern).fused;
  for (const NearMiss& miss : plan.declined) ++counter(miss.pattern).declined;
  return plan;
}

Count fusion_count(Pattern pattern) { return {counter(pattern).fused, counter(pattern).declined}; }

}  // namespace moefuse::graph
