#pragma once

#include <cstdint>
#include <vector>

#include "graph/match.h"

namespace moefuse::graph {

// The rules that concern the rest of the graph, and so hold for every pattern.
class Legality {
 public:
  // `readers` has the number of edges that read each node.
  explicit Legality(std::vector<int> readers);

  // Settles the group's nodes and its position, or declines the match.
  void check(Match& match);

 private:
  enum class Membership : std::uint8_t { kOutside, kKept, kPassed };

  void collect(const Match& match);
  void sort_candidates();
  void check_readers(Match& match);
  void check_order(Match& match) const;
  void check_host_writes(Match& match) const;

  std::vector<int> readers_;
  // These two are all zero between calls.
  std::vector<Membership> membership_;
  std::vector<std::uint8_t> is_input_;
  // Of the candidates alone.
  std::vector<int> readers_inside_;
  // The kept nodes, and the reshapes and casts that were looked through, last first.
  std::vector<int> candidates_;
};

}  // namespace moefuse::graph
