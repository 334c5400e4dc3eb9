#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "moefuse/kinds.h"

namespace moefuse {

/// Bytes in one element.
std::int64_t size_of(DType dtype);
/// PyTorch's name for the type, such as "bfloat16", or GGUF's, such as "gguf_q4_k".
std::string to_string(DType dtype);

enum class DeviceKind : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {DeviceKind::kCuda, index}; }
  bool operator==(const Device&) const = default;
};

/// "cpu" or "cuda:N".
std::string to_string(Device device);

/// Reads "cpu", "cuda", "cuda:N" or "auto", which is the first supported GPU or else the CPU.
/// Throws `DeviceError`, saying what is missing, for a GPU that cannot be used.
Device find_device(std::string_view name);

/// A `cudaStream_t`. Null is the default stream, and the CPU ignores it.
struct Stream {
  void* handle = nullptr;
};

/// Up to `kMaxRank` sizes or strides, held without allocating.
class Dims {
 public:
  static constexpr int kMaxRank = 4;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values);
  explicit Dims(std::span<const std::int64_t> values);

  int rank() const { return rank_; }
  std::int64_t operator[](int axis) const { return values_[axis]; }
  std::int64_t& operator[](int axis) { return values_[axis]; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + rank_; }
  bool operator==(const Dims&) const = default;

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

/// "[2, 3]".
std::string to_string(const Dims& dims);

/// A strided view of memory. Copying a `Tensor` copies the view, never the elements.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kF32;
  Device device = {};
  Dims shape = {};
  /// In elements.
  Dims strides = {};
  /// Keeps `data` alive. Empty when the caller does that.
  std::shared_ptr<const void> owner = {};

  /// A packed, row-major view of the caller's memory.
  static Tensor view(void* data, DType dtype, const Dims& shape, Device device = {});
  /// Packed, uninitialised memory that lives as long as any view of it.
  static Tensor empty(DType dtype, const Dims& shape, Device device = {});

  int rank() const { return shape.rank(); }
  std::int64_t num_elements() const;
  /// The size of a packed copy.
  std::int64_t num_bytes() const { return num_elements() * size_of(dtype); }
  bool is_packed() const;

  /// Entries `[begin, end)` along `axis`.
  Tensor slice(int axis, std::int64_t begin, std::int64_t end) const;
  /// Entry `index` of the first axis, with that axis removed.
  Tensor operator[](std::int64_t index) const;
  /// The view with the last two axes exchanged.
  Tensor transposed() const;
  /// This view if it is on `target` already, or else a packed copy there. The copy of a transposed
  /// view is a transposed view.
  Tensor to(Device target) const;
};

/// Copies between tensors of one shape and dtype on any devices, and returns when it is done.
/// Elements along the last axis must be adjacent. Work on streams other than the default one is
/// not waited for.
void copy(const Tensor& source, const Tensor& destination);

/// Waits for the work that is queued on `stream`.
void synchronize(Device device, Stream stream = {});

}  // namespace moefuse
