#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "moefuse/graph.h"

namespace moefuse::graph {

// The names under which ops cross to Python and are recorded in files.
std::string_view name_of(Op op);
// Throws `ArgumentError` for any other text.
Op op_named(std::string_view name);

// "node 7 (name)".
std::string label(std::span<const Node> nodes, int index);

// Returns how many edges read each node. Throws `ArgumentError` for a cycle, a dangling input or
// shapes that do not fit an op, so that the patterns need not look for those.
std::vector<int> check_and_count_readers(std::span<const Node> nodes);

}  // namespace moefuse::graph
