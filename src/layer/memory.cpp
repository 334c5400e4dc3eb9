// The parts of `Tensor` and of the specs that need a device: allocating, and copying.
#include <cstddef>
#include <cstring>
#include <new>
#include <vector>

#include "core/argument.h"
#include "core/fields.h"
#include "core/parts.h"
#include "cuda/runtime/device.h"
#include "moefuse/spec.h"
#include "moefuse/tensor.h"

namespace moefuse {
namespace {

// A cache line, and the widest vector.
constexpr std::align_val_t kCpuAlignment{64};

std::shared_ptr<void> allocate(Device device, std::size_t bytes) {
  if (device.kind == DeviceKind::kCuda) return cuda::allocate(device.index, bytes);
  return {::operator new(bytes, kCpuAlignment),
          [](void* data) { ::operator delete(data, kCpuAlignment); }};
}

// One loop of a copy, with its steps in bytes.
struct Loop {
  std::int64_t count;
  std::int64_t source_step;
  std::int64_t destination_step;
};

// Innermost first, merged wherever both sides allow it. The first loop is over adjacent bytes, and
// for packed tensors it is the only one.
std::vector<Loop> loops_of(const Tensor& source, const Tensor& destination) {
  const std::int64_t element = size_of(source.dtype);
  std::vector<Loop> loops = {{element, 1, 1}};
  for (int axis = source.rank() - 1; axis >= 0; --axis) {
    const Loop outer{source.shape[axis], source.strides[axis] * element,
                     destination.strides[axis] * element};
    if (outer.count == 1) continue;
    Loop& inner = loops.back();
    if (outer.source_step == inner.count * inner.source_step &&
        outer.destination_step == inner.count * inner.destination_step) {
      inner.count *= outer.count;
    } else {
      loops.push_back(outer);
    }
  }
  return loops;
}

// `device` is the GPU that takes part, if one does.
void run_loops(std::span<const Loop> loops, const std::byte* source, std::byte* destination,
               Device device) {
  const bool on_gpu = device.kind == DeviceKind::kCuda;
  const std::int64_t row_bytes = loops.front().count;
  const Loop& outer = loops.back();
  if (loops.size() == 1 && on_gpu) {
    cuda::copy_rows(device.index, source, row_bytes, destination, row_bytes, row_bytes, 1);
  } else if (loops.size() == 1) {
    std::memmove(destination, source, row_bytes);
  } else if (loops.size() == 2 && on_gpu && outer.source_step >= row_bytes &&
             outer.destination_step >= row_bytes) {
    cuda::copy_rows(device.index, source, outer.source_step, destination, outer.destination_step,
                    row_bytes, outer.count);
  } else {
    for (std::int64_t i = 0; i < outer.count; ++i) {
      run_loops(loops.first(loops.size() - 1), source + i * outer.source_step,
                destination + i * outer.destination_step, device);
    }
  }
}

template <typename Spec>
Spec moved_to(Device target, Spec spec) {
  for_each_tensor(spec, [&](const std::string&, Tensor& tensor) { tensor = tensor.to(target); });
  return spec;
}

}  // namespace

Tensor Tensor::empty(DType dtype, const Dims& shape, Device device) {
  Tensor tensor = view(nullptr, dtype, shape, device);
  const std::shared_ptr<void> memory = allocate(device, tensor.num_bytes());
  tensor.data = memory.get();
  tensor.owner = memory;
  return tensor;
}

Tensor Tensor::to(Device target) const {
  if (device == target) return *this;
  const Tensor rows = is_transposed(*this) ? transposed() : *this;
  const Tensor moved = empty(dtype, rows.shape, target);
  copy(rows, moved);
  return is_transposed(*this) ? moved.transposed() : moved;
}

void copy(const Tensor& source, const Tensor& destination) {
  const Argument from{"source", source};
  from.has_rows().has_data();
  Argument{"destination", destination}
      .has_shape(source.shape, "of source")
      .has_dtype_of(from)
      .has_rows()
      .has_data();
  if (source.num_elements() == 0) return;
  run_loops(loops_of(source, destination), static_cast<const std::byte*>(source.data),
            static_cast<std::byte*>(destination.data),
            source.device.kind == DeviceKind::kCuda ? source.device : destination.device);
}

ExpertsSpec ExpertsSpec::to(Device target) const { return moved_to(target, *this); }
LayerSpec LayerSpec::to(Device target) const { return moved_to(target, *this); }

}  // namespace moefuse
