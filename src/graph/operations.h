// From a group to the library's specs and operations.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "moefuse/graph.h"

namespace moefuse::graph {

// What keeps the back end of the group's device from running it. Needs no addresses and no GPU.
std::optional<std::string> why_unsupported(const Group& group, bool host_converts);

// Throws `ArgumentError` for a group that cannot be run.
std::function<void(Stream)> make_operation(const Group& group);

// Where the buffers would be cut if there were no groups.
std::vector<int> even_boundaries(int num_nodes, int num_buffers);

}  // namespace moefuse::graph
