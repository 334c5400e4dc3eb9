#include "distributed/wire.h"

#include <algorithm>

#include "core/fail.h"

namespace moefuse::distributed {

Wire::Wire(Collectives& collectives, Device device, Stream stream)
    : collectives_(collectives), device_(device), stream_(stream) {
  require_in_step(collectives);
  collectives.has_unfinished_call_ = true;
}

void Wire::require_in_step(const Collectives& collectives) {
  if (!collectives.has_unfinished_call_) return;
  fail<DeviceError>(
      "an earlier call on rank {} did not finish, so the ranks are out of step; make a new group, "
      "and new layers on it",
      collectives.rank().index);
}

Tensor Wire::empty(DType dtype, std::int64_t rows, std::int64_t columns) const {
  // Never nothing, so that every buffer has an address of its own.
  const std::shared_ptr<void> memory =
      collectives_.allocate(std::max<std::int64_t>(rows * columns * size_of(dtype), 1));
  Tensor tensor = Tensor::view(memory.get(), dtype, {rows, columns}, device_);
  tensor.owner = memory;
  return tensor;
}

Tensor Wire::upload(const Tensor& values) const {
  Tensor tensor = empty(values.dtype, values.shape[0], values.shape[1]);
  // The host may hand out memory that work on the stream still uses.
  synchronize(device_, stream_);
  copy(values, tensor);
  return tensor;
}

void Wire::download(const Tensor& tensor, void* values) const {
  synchronize(device_, stream_);
  copy(tensor, Tensor::view(values, tensor.dtype, tensor.shape));
}

void Wire::exchange(const Tensor& send, const Counts& send_rows, const Tensor& receive,
                    const Counts& receive_rows) const {
  const auto in_bytes = [row_bytes = send.shape[1] * size_of(send.dtype)](Counts counts) {
    for (std::int64_t& count : counts) count *= row_bytes;
    return counts;
  };
  collectives_.all_to_all(send.data, in_bytes(send_rows), receive.data, in_bytes(receive_rows));
}

std::vector<std::int32_t> Wire::gather_from_all(const std::vector<std::int32_t>& words) const {
  std::vector<std::int32_t> copies;
  for (int to = 0; to < rank().count; ++to) copies.insert(copies.end(), words.begin(), words.end());
  const Counts each(rank().count, std::ssize(words));
  const Tensor all = empty(DType::kI32, std::ssize(copies), 1);
  exchange(upload(copies), each, all, each);
  return download<std::int32_t>(all);
}

}  // namespace moefuse::distributed
