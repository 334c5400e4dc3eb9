#include <algorithm>
#include <cstdint>

#include "core/fail.h"
#include "graph/operations.h"
#include "moefuse/graph.h"

namespace moefuse::graph {
namespace {

// The first buffer is enough work to keep the device busy while the others are encoded.
constexpr int kFirstBufferNodes = 64;
constexpr int kFirstBufferShare = 10;

}  // namespace

std::vector<int> even_boundaries(int num_nodes, int num_buffers) {
  if (num_buffers < 1 || num_buffers > kMaxBuffers) {
    fail("num_buffers: expected 1 to {}, got {}", kMaxBuffers, num_buffers);
  }
  const int first = std::min(std::max(kFirstBufferNodes, num_nodes / kFirstBufferShare),
                             num_nodes / (num_buffers + 1));
  std::vector<int> boundaries = {0};
  for (std::int64_t i = 0; i < num_buffers - 1; ++i) {
    boundaries.push_back(first + static_cast<int>((num_nodes - first) * i / (num_buffers - 1)));
  }
  boundaries.push_back(num_nodes);
  return boundaries;
}

std::vector<int> buffer_boundaries(const Plan& plan, int num_buffers) {
  std::vector<int> boundaries = even_boundaries(plan.num_nodes, num_buffers);
  // Groups may interleave, so the end of one may lie inside the next.
  auto group = plan.groups.begin();
  int reach = 0;
  for (int& boundary : boundaries) {
    boundary = std::max(boundary, reach);
    for (; group != plan.groups.end() && group->nodes.front() < boundary; ++group) {
      boundary = std::max(boundary, group->nodes.back() + 1);
    }
    reach = boundary;
  }
  return boundaries;
}

std::vector<Step> steps(const Plan& plan, int begin, int end) {
  if (begin < 0 || begin > end || end > plan.num_nodes) {
    fail("steps: expected a range inside [0, {}), got [{}, {})", plan.num_nodes, begin, end);
  }
  std::vector<Step> all(end - begin);
  for (int index = begin; index < end; ++index) all[index - begin].node = index;
  for (const Group& group : plan.groups) {
    if (group.nodes.front() < begin || group.nodes.back() >= end) continue;
    for (const int index : group.nodes) all[index - begin].group = &group;
  }
  std::erase_if(all, [](const Step& step) {
    return step.group != nullptr && step.node != step.group->position;
  });
  return all;
}

}  // namespace moefuse::graph
