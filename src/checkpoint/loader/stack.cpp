#include "checkpoint/loader/stack.h"

#include <algorithm>
#include <cstring>

#include "checkpoint/loader/weight_memory.h"
#include "core/argument.h"
#include "math/formats.h"

namespace moefuse::checkpoint {
namespace {

template <typename Code, typename Decode>
void append_decoded(const StoredTensor& part, const Decode& decode, std::vector<float>& values) {
  std::vector<Code> codes(part.bytes / sizeof(Code));
  std::memcpy(codes.data(), part.map().get(), part.bytes);
  std::ranges::transform(codes, std::back_inserter(values), decode);
}

std::vector<float> widen(const std::vector<StoredTensor>& parts) {
  std::vector<float> values;
  for (const StoredTensor& part : parts) {
    if (part.format == kE8M0) {
      append_decoded<std::uint8_t>(part, math::e8m0_to_float, values);
    } else if (const DType dtype = part.dtype(kFloatTypes); dtype == DType::kF32) {
      append_decoded<float>(part, std::identity(), values);
    } else {
      append_decoded<std::uint16_t>(
          part, dtype == DType::kF16 ? math::f16_to_float : math::bf16_to_float, values);
    }
  }
  return values;
}

// As bytes, because a file's tensors need not be aligned.
void copy_bytes(void* source, std::int64_t bytes, const Tensor& destination, std::int64_t offset) {
  constexpr DType kByte = DType::kF8E4M3;
  const Tensor all =
      Tensor::view(destination.data, kByte, {destination.num_bytes()}, destination.device);
  copy(Tensor::view(source, kByte, {bytes}), all.slice(0, offset, offset + bytes));
}

}  // namespace

Tensor Stack::load(std::optional<Device> device) const {
  if (!device) return Tensor::view(nullptr, dtype, shape);

  const auto is_narrow = [](const StoredTensor& part) { return part.format != "F32"; };
  if (dtype == DType::kF32 && std::ranges::any_of(parts, is_narrow)) {
    std::vector<float> values = widen(parts);
    Tensor tensor = Tensor::empty(dtype, shape, *device);
    copy(Tensor::view(values.data(), dtype, shape), tensor);
    return tensor;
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
