#pragma once

#include <vector>

namespace moefuse::graph {

// Where the buffers would be cut if there were no groups.
std::vector<int> even_boundaries(int num_nodes, int num_buffers);

}  // namespace moefuse::graph
