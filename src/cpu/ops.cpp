#include "cpu/ops.h"

#include <algorithm>
#include <array>
#include <cstddef>

#include "cpu/parallel.h"
#include "cpu/simd/rows.h"

namespace moefuse::cpu {
namespace {

constexpr std::int64_t kRunLength = 1024;
using Run = std::array<float, kRunLength>;

// Without its owner, whose count every thread would write to.
Tensor advanced(const Tensor& tensor, std::int64_t elements) {
  return {static_cast<std::byte*>(tensor.data) + elements * size_of(tensor.dtype), tensor.dtype,
          tensor.device, tensor.shape, tensor.strides};
}

// `compute(row, first_column, result)` fills one run of one row.
template <typename Compute>
void for_each_run(const Tensor& out, const Compute& compute) {
  const std::int64_t runs = ceil_div(out.shape[1], kRunLength);
  parallel_for(out.shape[0] * runs, kTokenGrain, [&](std::int64_t task) {
    const std::int64_t first = task % runs * kRunLength;
    Run storage;
    const std::span result = std::span(storage).first(std::min(kRunLength, out.shape[1] - first));
    compute(task / runs, first, result);
    store_row(result, advanced(out, first), task / runs);
  });
}

}  // namespace

void activate(const Tensor& gate, const Tensor& up, math::ActivationParams params,
              const Tensor& out) {
  for_each_run(out, [&](std::int64_t row, std::int64_t first, std::span<float> result) {
    Run ups;
    load_row(gate, row, first, result);
    load_row(up, row, first, std::span(ups).first(result.size()));
    for (std::size_t i = 0; i < result.size(); ++i) {
      result[i] = math::activate(result[i], ups[i], params);
    }
  });
}

void reduce(const Tensor& values, const Tensor& weights, const Tensor& out) {
  for_each_run(out, [&](std::int64_t row, std::int64_t first, std::span<float> sum) {
    std::fill(sum.begin(), sum.end(), 0.0F);
    for (std::int64_t slot = 0; slot < values.shape[1]; ++slot) {
      Run term;
      float weight = 0;
      load_row(weights, row, slot, {&weight, 1});
      load_row(values, row, slot * values.strides[1] + first, std::span(term).first(sum.size()));
      for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += weight * term[i];
    }
  });
}

void gather(const Tensor& source, const Tensor& rows, const Tensor& out) {
  const std::int64_t bytes = out.shape[1] * size_of(out.dtype);
  parallel_for(out.shape[0], kTokenGrain, [&](std::int64_t i) {
    const std::int32_t row = static_cast<const std::int32_t*>(rows.data)[i * rows.strides[0]];
    auto* const to = static_cast<std::byte*>(out.data) + i * bytes;
    if (row < 0) {
      std::fill_n(to, bytes, std::byte{});
    } else {
      std::copy_n(static_cast<std::byte*>(advanced(source, row * source.strides[0]).data), bytes,
                  to);
    }
  });
}

}  // namespace moefuse::cpu
