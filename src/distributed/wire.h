// Rows on the host's transport.
#pragma once

#include <cstdint>
#include <vector>

#include "moefuse/distributed.h"

namespace moefuse::distributed {

// One for each rank.
using Counts = std::vector<std::int64_t>;

// One call's use of the transport. All its tensors are packed matrices on one device.
//
// A call that never gets to `finish` has left its peers in an exchange that this rank will not
// make. They would take the next call's for it, so no further `Wire` can be made.
class Wire {
 public:
  Wire(Collectives& collectives, Device device, Stream stream);
  static void require_in_step(const Collectives& collectives);
  // For a point at which every rank stops, be it with an error.
  void finish() const { collectives_.has_unfinished_call_ = false; }

  Rank rank() const { return collectives_.rank(); }
  Tensor empty(DType dtype, std::int64_t rows, std::int64_t columns) const;

  // These wait for the stream. The values are 32-bit words, or structs of them.
  template <typename T>
  Tensor upload(const std::vector<T>& values, DType dtype = DType::kI32) const {
    return upload(Tensor::view(const_cast<T*>(values.data()), dtype,
                               {std::ssize(values), std::int64_t{sizeof(T)} / size_of(dtype)}));
  }
  template <typename T>
  std::vector<T> download(const Tensor& tensor) const {
    std::vector<T> values(tensor.num_bytes() / sizeof(T));
    download(tensor, values.data());
    return values;
  }

  // Both start where a tensor of `empty` does.
  void exchange(const Tensor& send, const Counts& send_rows, const Tensor& receive,
                const Counts& receive_rows) const;
  // Every rank's `words`, one after another. All must have as many.
  std::vector<std::int32_t> gather_from_all(const std::vector<std::int32_t>& words) const;

 private:
  Tensor upload(const Tensor& values) const;
  void download(const Tensor& tensor, void* values) const;

  Collectives& collectives_;
  Device device_;
  Stream stream_;
};

}  // namespace moefuse::distributed
