// The patterns, and the parts that longer ones are made of. A part keeps its nodes, fills in its
// part of the spec and returns its loose ends, or nothing if the chain is something else.
#pragma once

#include <cstdint>
#include <optional>

#include "graph/match.h"

namespace moefuse::graph {

struct Routed {
  int ids;
  int logits_edge;
};

// Without a gate, both are the edge of up.
struct Activated {
  int gate_edge;
  int up_edge;
};

struct Reduced {
  int values_edge;
  int weights_edge;
  std::int64_t tokens;
  std::int64_t slots;
  std::int64_t width;
};

// `kBare` leaves the clamps and the up bias to the host.
enum class Extent : std::uint8_t { kLongest, kBare };

std::optional<Routed> parse_routing(Match& match, int last);
std::optional<Activated> parse_activation(Match& match, int last, Extent extent);
// Also the kinds that run only inside the experts.
std::optional<Activated> parse_expert_activation(Match& match, int last);
std::optional<Reduced> parse_reduce(Match& match, int last);

// Each says whether `last` ends the pattern, legal or not, and binds the operands.
bool match_layer(Match& match, int last);
bool match_experts(Match& match, int last);
bool match_routing(Match& match, int last);
bool match_activation(Match& match, int last);
bool match_bare_activation(Match& match, int last);
bool match_reduce(Match& match, int last);

}  // namespace moefuse::graph
