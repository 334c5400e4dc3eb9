#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <future>
#include <memory>
#include <mutex>
#include <tuple>
#include <utility>

#include "core/fail.h"
#include "cuda/launch/target.h"
#include "cuda/runtime/context.h"
#include "cuda/runtime/memo.h"
#include "graph/operations.h"

namespace moefuse::graph {
namespace {

using Commands = std::vector<std::function<void(Stream)>>;
using Buffer = std::function<void()>;

void check_boundaries(const Plan& plan, std::span<const int> boundaries) {
  if (boundaries.size() < 2 || boundaries.size() > kMaxBuffers + 1 || boundaries.front() != 0 ||
      boundaries.back() != plan.num_nodes || !std::ranges::is_sorted(boundaries)) {
    fail("boundaries: expected 2 to {} positions in order from 0 to {}, got [{}]", kMaxBuffers + 1,
         plan.num_nodes, fmt::join(boundaries, ", "));
  }
}

// Before anything runs, so that a refusal leaves the graph's memory as it was.
void check_operands(const std::vector<Operand>& operands, Device device) {
  for (const auto& [role, node, view] : operands) {
    if (view.device != device) {
      fail("node {}: expected {} on {}, got {}", node, role, to_string(device),
           to_string(view.device));
    }
    if (view.data == nullptr && view.num_elements() > 0) {
      fail("node {}: expected an address for {}, got a null pointer", node, role);
    }
  }
}

Commands encode(const Plan& plan, int begin, int end,
                const std::shared_ptr<const CommandBuffers::Host>& host) {
  Commands commands;
  for (const Step& step : steps(plan, begin, end)) {
    if (step.group != nullptr) {
      commands.push_back(make_operation(*step.group));
    } else {
      commands.emplace_back([host, node = step.node](Stream stream) { (*host)(node, stream); });
    }
  }
  return commands;
}

struct Recorder {
  std::shared_ptr<void> stream;
  std::mutex mutex;
};

// A graph uses the scratch memory of the stream that it was captured on. So each stream that graphs
// are launched on has recorders of its own, and graphs that share scratch never run side by side.
Recorder& recorder_for(int device, Stream launch, std::size_t buffer) {
  // Never destroyed: graphs may outlive static destructors.
  static auto& recorders =
      *new cuda::Memo<std::tuple<int, void*, std::size_t>, std::unique_ptr<Recorder>>;
  return *recorders.get({device, launch.handle, buffer}, [&] {
    auto recorder = std::make_unique<Recorder>();
    recorder->stream = cuda::create_stream(device);
    return recorder;
  });
}

Buffer record(const Commands& commands, int device, Stream launch, std::size_t buffer) {
  Recorder& recorder = recorder_for(device, launch, buffer);
  const std::scoped_lock lock(recorder.mutex);
  const Stream stream{recorder.stream.get()};
  const cuda::Graph graph(device, stream, [&] {
    for (const auto& command : commands) command(stream);
  });
  // The graph's upload, which the launch stream would not wait for.
  cuda::synchronize(device, stream);
  return [graph, launch] { graph.replay(launch); };
}

// While one thread captures, the driver refuses some calls from the others, unless they opt out.
std::unique_ptr<cuda::RelaxedCapture> relax(Device device) {
  return device.kind == DeviceKind::kCuda ? std::make_unique<cuda::RelaxedCapture>() : nullptr;
}

}  // namespace

CommandBuffers::CommandBuffers(const Plan& plan, std::span<const int> boundaries, const Host& host,
                               Device device, Stream stream) {
  check_boundaries(plan, boundaries);
  if (!host) fail("host: expected a function, got an empty one");
  for (const Group& group : plan.groups) {
    check_operands(group.inputs, device);
    check_operands(group.outputs, device);
  }
  const bool on_gpu = device.kind == DeviceKind::kCuda;
  if (on_gpu) cuda::target_of(device.index);

  const auto shared_host = std::make_shared<const Host>(host);
  const auto make_buffer = [&](std::size_t index) -> Buffer {
    std::optional<cuda::ContextScope> context;
    if (on_gpu) context.emplace(device.index);
    const auto relaxed = relax(device);
    Commands commands = encode(plan, boundaries[index], boundaries[index + 1], shared_host);
    if (commands.empty()) return [] {};
    if (on_gpu) return record(commands, device.index, stream, index);
    return [commands = std::move(commands)] {
      for (const auto& command : commands) command({});
    };
  };
  // This thread takes the first. A future waits for its thread, also when an error unwinds it.
  std::vector<std::future<Buffer>> pending;
  for (std::size_t index = 0; index + 1 < boundaries.size(); ++index) {
    pending.push_back(
        std::async(index == 0 ? std::launch::deferred : std::launch::async, make_buffer, index));
  }
  const auto relaxed = relax(device);
  for (std::future<Buffer>& next : pending) buffers_.emplace_back(next.get())();
}

void CommandBuffers::replay() const {
  for (const Buffer& buffer : buffers_) buffer();
}

}  // namespace moefuse::graph
