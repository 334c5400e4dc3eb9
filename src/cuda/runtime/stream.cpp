// Streams, and the graphs that are captured from them.
#include <tuple>
#include <utility>

#include "core/fail.h"
#include "cuda/runtime/context.h"

namespace moefuse::cuda {
namespace {

std::shared_ptr<void> own_graph(int device, cu::Handle graph) {
  return own(device, graph, [](void* dropped) { driver().graph_destroy(dropped); });
}

std::shared_ptr<void> capture(int device, Stream stream, const std::function<void()>& record) {
  cu::Handle graph = nullptr;
  // The strictest mode, so that what captures here captures in any host.
  driver().stream_begin_capture(stream.handle, cu::kCaptureModeGlobal);
  try {
    record();
  } catch (...) {
    driver().stream_end_capture.unchecked(stream.handle, &graph);
    if (graph != nullptr) driver().graph_destroy.unchecked(graph);
    throw;
  }
  driver().stream_end_capture(stream.handle, &graph);
  return own_graph(device, graph);
}

std::shared_ptr<void> create_event(int device) {
  cu::Handle event = nullptr;
  driver().event_create(&event, cu::kEventDefault);
  return own(device, event, [](void* dropped) { driver().event_destroy(dropped); });
}

}  // namespace

void synchronize(int device, Stream stream) {
  const ContextScope context(device);
  // Another stream's capture is no reason to refuse this one.
  const RelaxedCapture relaxed;
  driver().stream_synchronize(stream.handle);
}

std::optional<Capture> capture_of(int device, Stream stream) {
  const ContextScope context(device);
  int status = cu::kCaptureStatusNone;
  Capture capture{};
  driver().stream_get_capture_info(stream.handle, &status, &capture.id, &capture.graph, nullptr,
                                   nullptr);
  if (status == cu::kCaptureStatusNone) return std::nullopt;
  if (status != cu::kCaptureStatusActive) fail<DeviceError>("the stream's capture has failed");
  return capture;
}

void keep_with_graph(int device, const Capture& capture, std::shared_ptr<void> object) {
  using Kept = std::shared_ptr<void>;
  const ContextScope context(device);
  auto kept = std::make_unique<Kept>(std::move(object));
  cu::Handle owner = nullptr;
  driver().user_object_create(
      &owner, kept.get(), [](void* dropped) { delete static_cast<Kept*>(dropped); }, 1,
      cu::kUserObjectNoDestructorSync);
  std::ignore = kept.release();
  driver().graph_retain_user_object(capture.graph, owner, 1, cu::kGraphUserObjectMove);
}

std::shared_ptr<void> create_stream(int device) {
  const ContextScope context(device);
  const RelaxedCapture relaxed;
  cu::Handle stream = nullptr;
  driver().stream_create(&stream, cu::kStreamNonBlocking);
  return own(device, stream, [](void* dropped) { driver().stream_destroy(dropped); });
}

Graph::Graph(int device, Stream stream, const std::function<void()>& record) : device_(device) {
  const ContextScope context(device);
  const std::shared_ptr<void> graph = capture(device, stream, record);
  cu::Handle executable = nullptr;
  driver().graph_instantiate(&executable, graph.get(), 0);
  executable_ =
      own(device, executable, [](void* dropped) { driver().graph_exec_destroy(dropped); });
  // Otherwise the first replay would pay for it.
  driver().graph_upload(executable, stream.handle);
}

void Graph::replay(Stream stream) const {
  const ContextScope context(device_);
  driver().graph_launch(executable_.get(), stream.handle);
}

double Graph::timed_replay_us(Stream stream) const {
  const ContextScope context(device_);
  const std::shared_ptr<void> start = create_event(device_);
  const std::shared_ptr<void> stop = create_event(device_);
  driver().event_record(start.get(), stream.handle);
  driver().graph_launch(executable_.get(), stream.handle);
  driver().event_record(stop.get(), stream.handle);
  driver().event_synchronize(stop.get());
  float milliseconds = 0.0F;
  driver().event_elapsed_ms(&milliseconds, start.get(), stop.get());
  return 1e3 * milliseconds;
}

}  // namespace moefuse::cuda
