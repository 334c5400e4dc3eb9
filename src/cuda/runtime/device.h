// GPUs, their memory and their kernels, over a driver that is loaded at run time. Failures throw
// `DeviceError`. Every function makes the device's primary context current for as long as it needs
// to, and leaves the thread's own as it found it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "moefuse/tensor.h"

namespace moefuse::cuda {

// Zero when there is no driver.
int device_count();

struct DeviceInfo {
  std::string name;
  int multiprocessors = 0;
  std::int64_t l2_bytes = 0;
  // The compute capability, such as 90.
  int architecture = 0;
  // The most that one block may have.
  int shared_bytes = 0;
  // The driver's, such as 12080.
  int cuda_version = 0;
};

const DeviceInfo& device_info(int device);

// Allowed while a stream is capturing. Freeing waits for the device.
std::shared_ptr<void> allocate(int device, std::size_t bytes);
// Host memory that the device's kernels can write at the same address.
std::shared_ptr<void> allocate_mapped(int device, std::size_t bytes);

// A blocking copy of `rows` runs of `row_bytes`, where either side or both are on `device`.
void copy_rows(int device, const void* source, std::size_t source_pitch, void* destination,
               std::size_t destination_pitch, std::size_t row_bytes, std::size_t rows);
void fill_bytes(int device, void* destination, std::uint8_t value, std::size_t bytes,
                Stream stream);
void synchronize(int device, Stream stream);

// A graph that is being captured. No two in a process have the same id.
struct Capture {
  std::uint64_t id;
  void* graph;
};

std::optional<Capture> capture_of(int device, Stream stream);
// `object` is dropped when the graph, its executables and their launches are all over. That happens
// on a thread of the driver's, where no CUDA call is allowed.
void keep_with_graph(int device, const Capture& capture, std::shared_ptr<void> object);

// A stream that does not synchronise with the default one. `Stream{owner.get()}` names it.
std::shared_ptr<void> create_stream(int device);

// The work that `record` queues on `stream`, which cannot be the default one, as a CUDA graph.
class Graph {
 public:
  Graph(int device, Stream stream, const std::function<void()>& record);
  void replay(Stream stream) const;
  // Replays once, waits, and returns the time on the device.
  double timed_replay_us(Stream stream) const;

 private:
  int device_;
  std::shared_ptr<void> executable_;
};

// Holds the device's primary context current, so that a run of launches pays for that once.
class ContextScope {
 public:
  explicit ContextScope(int device);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  bool pushed_ = false;
};

struct LaunchShape {
  unsigned blocks = 1;
  unsigned threads = 32;
  unsigned cluster_blocks = 1;
};

// A kernel that takes one struct by value. Making one is allowed while a stream is capturing.
class Kernel {
 public:
  Kernel() = default;
  // A cubin, or PTX, is loaded once for each device, and stays for the life of the process. With
  // `starts_early`, a launch is a programmatic dependent one: the kernel may start before the one
  // ahead of it has finished, and must wait for it with `griddepcontrol.wait`.
  Kernel(int device, std::span<const char> cubin, const char* name, unsigned shared_bytes = 0,
         bool starts_early = true);

  // Needs a `ContextScope`.
  void launch(LaunchShape shape, const void* params, Stream stream) const;

 private:
  void* function_ = nullptr;
  unsigned shared_bytes_ = 0;
  bool starts_early_ = false;
};

// CUtensorMap: what the tensor memory accelerator needs to know of a tensor.
struct alignas(64) TensorMap {
  std::array<std::uint64_t, 16> opaque;
};

// What L2 reads from memory when a box misses it. A line is 128 bytes.
enum class L2Fetch : std::uint8_t { kLine, kTwoLines };

// A map of bytes, where reads outside `sizes` give zero. Axes are listed fastest first, and
// `strides` (in bytes) has no entry for the first. A box is swizzled unless its rows are shorter
// than 128 bytes.
TensorMap make_tensor_map(int device, const void* base, std::span<const std::uint64_t> sizes,
                          std::span<const std::uint64_t> strides,
                          std::span<const std::uint32_t> box, L2Fetch fetch = L2Fetch::kTwoLines);

}  // namespace moefuse::cuda
