// What the plug-in tells its user. docs/llama-cpp.md lists the variables that ask for it.
#pragma once

#include <span>
#include <string_view>

#include "moefuse/graph.h"

namespace moefuse::llama {

// A line on stderr.
void tell(std::string_view message);
void report_plan(std::span<const graph::Node> nodes, const graph::Plan& plan);
void report_run(graph::Pattern pattern);

}  // namespace moefuse::llama
