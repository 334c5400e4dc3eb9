// The names under which ops cross to Python and are recorded in files.
#pragma once

#include <string_view>

#include "moefuse/graph.h"

namespace moefuse::graph {

std::string_view name_of(Op op);
// Throws `ArgumentError` for any other text.
Op op_named(std::string_view name);

}  // namespace moefuse::graph
