#include "support/tensors.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "math/formats.h"

namespace moefuse::test {
namespace {

template <typename Element>
void put(const Tensor& tensor, std::int64_t index, Element value) {
  static_cast<Element*>(tensor.data)[index] = value;
}

void encode(const Tensor& tensor, std::int64_t index, double value) {
  switch (tensor.dtype) {
    case DType::kF32:
      return put(tensor, index, static_cast<float>(value));
    case DType::kF16:
      return put(tensor, index, math::float_to_f16(static_cast<float>(value)));
    case DType::kBF16:
      return put(tensor, index, math::float_to_bf16(static_cast<float>(value)));
    case DType::kF8E4M3:
      return put(tensor, index, math::float_to_e4m3(static_cast<float>(value)));
    case DType::kI32:
      return put(tensor, index, static_cast<std::int32_t>(value));
    case DType::kI64:
      return put(tensor, index, static_cast<std::int64_t>(value));
    default:
      return put(tensor, index, static_cast<std::uint8_t>(value));
  }
}

std::vector<std::uint8_t> bytes_of(const Tensor& tensor) {
  std::vector<std::uint8_t> bytes(tensor.num_bytes());
  copy(tensor, Tensor::view(bytes.data(), tensor.dtype, tensor.shape));
  return bytes;
}

Dims widened(Dims shape, std::int64_t extra) {
  shape[shape.rank() - 1] += extra;
  return shape;
}

}  // namespace

Tensor make_tensor(DType dtype, const Dims& shape, const std::vector<double>& values) {
  Tensor tensor = Tensor::empty(dtype, shape);
  const std::int64_t count = std::min<std::int64_t>(std::ssize(values), tensor.num_elements());
  for (std::int64_t i = 0; i < count; ++i) encode(tensor, i, values[i]);
  auto* bytes = static_cast<std::byte*>(tensor.data);
  for (std::int64_t done = count * size_of(dtype); done < tensor.num_bytes(); done *= 2) {
    std::copy_n(bytes, std::min(done, tensor.num_bytes() - done), bytes + done);
  }
  return tensor;
}

Tensor zeros(DType dtype, const Dims& shape) { return make_tensor(dtype, shape, {0}); }

Tensor poisoned(DType dtype, const Dims& shape, Device device) {
  const Tensor tensor = Tensor::empty(dtype, shape);
  std::memset(tensor.data, 0xFF, tensor.num_bytes());
  return tensor.to(device);
}

Tensor random_normal(DType dtype, const Dims& shape, unsigned seed, double deviation, double mean) {
  // Large tensors repeat their draws. With a prime period, no two nearby rows are alike.
  constexpr std::int64_t kPeriod = 65521;
  std::mt19937 engine(seed);
  std::normal_distribution<double> normal(mean, deviation);
  std::vector<double> draws(std::min(kPeriod, Tensor::view(nullptr, dtype, shape).num_elements()));
  for (double& draw : draws) draw = normal(engine);
  return make_tensor(dtype, shape, draws);
}

void fill(const Tensor& view, double value) {
  copy(make_tensor(view.dtype, view.shape, {value}), view);
}

Tensor element(const Tensor& tensor, const Dims& index) {
  Tensor view = tensor;
  for (int axis = 0; axis < index.rank(); ++axis) {
    view = view.slice(axis, index[axis], index[axis] + 1);
  }
  return view;
}

// The margin after a row is twice that before it, so that an odd one gives an odd stride.
Framed::Framed(const Tensor& source, Device device, std::int64_t margin)
    : whole(poisoned(source.dtype, widened(source.shape, 3 * margin), device)),
      view(whole.slice(source.rank() - 1, margin, margin + source.shape[source.rank() - 1])) {
  copy(source, view);
}

bool Framed::margins_are_intact() const {
  const int last = view.rank() - 1;
  const Framed fresh(view, Device::cpu(), (whole.shape[last] - view.shape[last]) / 3);
  return same_bits(whole, fresh.whole);
}

reference::Values values_of(const Tensor& tensor) {
  return reference::read_values(tensor.to(Device::cpu()));
}

reference::Ids ids_of(const Tensor& tensor) {
  return reference::read_ids(tensor.to(Device::cpu()));
}

testing::AssertionResult same_bits(const Tensor& a, const Tensor& b) {
  if (a.dtype != b.dtype || a.shape != b.shape) {
    return testing::AssertionFailure() << to_string(a.dtype) << to_string(a.shape) << " is not "
                                       << to_string(b.dtype) << to_string(b.shape);
  }
  const std::vector<std::uint8_t> left = bytes_of(a);
  const std::vector<std::uint8_t> right = bytes_of(b);
  const auto difference = std::mismatch(left.begin(), left.end(), right.begin()).first;
  if (difference == left.end()) return testing::AssertionSuccess();
  const std::int64_t index = (difference - left.begin()) / size_of(a.dtype);
  const std::int64_t width = a.shape[a.rank() - 1];
  return testing::AssertionFailure()
         << "the first difference is in row " << index / width << ", column " << index % width
         << " of " << to_string(a.shape);
}

}  // namespace moefuse::test
