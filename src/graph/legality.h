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
  void check_readers(Match& match);
  void check_order(Match& match) const;
  void check_host_writes(Match& match) const;

  std::vector<int> readers_;
  // These are all zero between calls.
  std::vector<Membership> membership_;
  std::vector<int> readers_inside_;
  // The kept nodes, and the reshapes and casts that were looked through.
  std::vector<int> candidates_;
};

}  // namespace moefuse::graph
