// Graphs as text, so that the planner can be tested on them without llama.cpp: a JSON object on a
// line for each node, and an empty line after each graph.
#pragma once

#include <iosfwd>
#include <span>
#include <vector>

#include "moefuse/graph.h"

namespace moefuse::llama {

void write_graph(std::span<const graph::Node> nodes, std::ostream& stream);
// The next graph, or no nodes at the end. Its addresses serve only to tell what overlaps.
std::vector<graph::Node> read_graph(std::istream& stream);

}  // namespace moefuse::llama
