#include "checkpoint/loader/stack.h"

#include <algorithm>
#include <cstring>

#include "checkpoint/loader/weight_memory.h"
#include "math/formats.h"

namespace moefuse::checkpoint {
namespace {

template <typename Code, typename Decode>
void widen_each(const Decode& decode, std::int64_t bytes, const std::uint8_t* from,
                std::uint8_t* to) {
  for (std::size_t i = 0; i < bytes / sizeof(Code); ++i) {
    Code code{};
    std::memcpy(&code, from + i * sizeof code, sizeof code);
    const float value = decode(code);
    std::memcpy(to + i * sizeof value, &value, sizeof value);
  }
}

}  // namespace

void widen(const StoredTensor& stored, const std::uint8_t* from, std::uint8_t* to) {
  const DType dtype = stored.dtype(kStoredScaleTypes);
  if (dtype == DType::kF8E8M0) {
    widen_each<std::uint8_t>(math::e8m0_to_float, stored.bytes, from, to);
  } else if (dtype == DType::kF32) {
    std::memcpy(to, from, stored.bytes);
  } else {
    widen_each<std::uint16_t>(dtype == DType::kF16 ? math::f16_to_float : math::bf16_to_float,
                              stored.bytes, from, to);
  }
}

void copy_bytes(void* source, std::int64_t bytes, const Tensor& destination, std::int64_t offset) {
  constexpr DType kByte = DType::kF8E4M3;
  const Tensor all =
      Tensor::view(destination.data, kByte, {destination.num_bytes()}, destination.device);
  copy(Tensor::view(source, kByte, {bytes}), all.slice(0, offset, offset + bytes));
}

Tensor Stack::load(std::optional<Device> device) const {
  if (!device) return Tensor::view(nullptr, dtype, shape);

  const auto is_narrow = [](const StoredTensor& part) { return part.format != "F32"; };
  if (dtype == DType::kF32 && std::ranges::any_of(parts, is_narrow)) {
    const Tensor tensor = Tensor::empty(dtype, shape);
    auto* to = static_cast<std::uint8_t*>(tensor.data);
    for (const StoredTensor& part : parts) {
      widen(part, static_cast<const std::uint8_t*>(part.map().get()), to);
      to += part.bytes / part.element_bytes() * size_of(dtype);
    }
    return tensor.to(*device);
  }

  // One part is mapped at a time, so the host never holds the layer twice.
  Tensor tensor = allocate_weights(dtype, shape, *device);
  std::int64_t offset = 0;
  for (const StoredTensor& part : parts) {
    copy_bytes(part.map().get(), part.bytes, tensor, offset);
    offset += part.bytes;
  }
  return tensor;
}

Tensor Stack::map() const {
  const std::shared_ptr<void> mapping = parts.front().map();
  Tensor tensor = Tensor::view(mapping.get(), dtype, shape);
  tensor.owner = mapping;
  return tensor;
}

}  // namespace moefuse::checkpoint
