// A host for the planner's tests: it builds a graph with memory of its own, and runs nodes one at a
// time in float64.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "moefuse/graph.h"

namespace moefuse::test {

using graph::Node;
using graph::Op;

class Builder {
 public:
  explicit Builder(Device device = {}) : device_(device) {}

  // Moves `value` to the device.
  int input(const Tensor& value, const std::string& name = {});
  // Gives the node poisoned memory.
  int add(Node node, const Dims& shape, DType dtype = DType::kF32);
  // With the shape of its first input.
  int map(Node node);
  int reshape(int source, const Dims& shape);
  int slice(int source, int axis, std::int64_t start, std::int64_t count);
  int expand(int source, int axis, std::int64_t count);

  Dims shape(int node) const { return nodes[node].value.shape; }
  // The last node of this name.
  int find(std::string_view name) const;
  Node& operator[](std::string_view name) { return nodes[find(name)]; }

  // These need the CPU.
  void run(int node) const;
  void run_unfused() const;
  void run_fused(const graph::Plan& plan) const;
  std::vector<double> read(int node) const;

  // Spoils every computed value.
  void poison() const;

  std::vector<Node> nodes;

 private:
  int push(Node node);

  Device device_;
};

bool is_computed(Op op);

}  // namespace moefuse::test
