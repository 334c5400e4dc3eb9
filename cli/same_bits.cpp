#include "cli/same_bits.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "cli/extras.h"
#include "presets/random.h"
#include "reference/compare.h"

namespace moefuse::cli {
namespace {

// NaN in every float format.
constexpr std::uint8_t kPoison = 0xFF;

// Gives `fill` a poisoned output of `tokens` rows like `x`'s. The result is on the CPU, and ends
// in one more row, which must still be poison.
template <typename Fill>
Tensor output_of(const Tensor& x, std::int64_t tokens, const Fill& fill) {
  const Tensor poisoned = Tensor::empty(x.dtype, {tokens + 1, x.shape[1]});
  std::memset(poisoned.data, kPoison, poisoned.num_bytes());
  const Tensor out = poisoned.to(x.device);
  fill(out.slice(0, 0, tokens));
  synchronize(x.device);
  return out.to(Device::cpu());
}

Tensor run_batch(const Layer& layer, const Tensor& x) {
  return output_of(x, x.shape[0],
                   [&](const Tensor& out) { layer(x, out, {}, made_up_extras(layer.spec(), x)); });
}

std::span<const std::uint8_t> bytes_of(const Tensor& row) {
  return {static_cast<const std::uint8_t*>(row.data), static_cast<std::size_t>(row.num_bytes())};
}

std::vector<std::int64_t> first_rows(std::int64_t count) {
  std::vector<std::int64_t> rows(count);
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}

}  // namespace

Tensor gather_rows(const Tensor& matrix, std::span<const std::int64_t> rows) {
  Tensor gathered = Tensor::empty(matrix.dtype, {std::ssize(rows), matrix.shape[1]});
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) copy(matrix[rows[i]], gathered[i]);
  return gathered;
}

SameBits::SameBits(const Layer& layer, Tensor x)
    : x_(std::move(x)),
      device_x_(x_.to(layer.device())),
      first_output_(run_batch(layer, device_x_).slice(0, 0, x_.shape[0])) {}

SameBits::Difference SameBits::prefix(const Layer& layer, std::int64_t tokens) const {
  return compare(run_batch(layer, device_x_.slice(0, 0, tokens)), first_rows(tokens));
}

SameBits::Difference SameBits::each_alone(const Layer& layer,
                                          std::span<const std::int64_t> rows) const {
  const auto fill = [&](const Tensor& out) {
    for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
      const Tensor x = device_x_.slice(0, rows[i], rows[i] + 1);
      layer(x, out.slice(0, i, i + 1), {}, made_up_extras(layer.spec(), x));
    }
  };
  return compare(output_of(device_x_, std::ssize(rows), fill), rows);
}

SameBits::Difference SameBits::shuffled(const Layer& layer) const {
  std::vector<std::int64_t> rows = first_rows(x_.shape[0]);
  std::ranges::sort(rows, {}, [](std::int64_t row) { return checkpoint::random_bits(0, row); });
  return compare(run_batch(layer, gather_rows(x_, rows).to(layer.device())), rows);
}

// Row i of `output` is for token `rows[i]`.
SameBits::Difference SameBits::compare(const Tensor& output,
                                       std::span<const std::int64_t> rows) const {
  const std::int64_t count = std::ssize(rows);
  const auto is_poison = [](std::uint8_t byte) { return byte == kPoison; };
  if (!std::ranges::all_of(bytes_of(output[count]), is_poison)) return "wrote past the last row";

  std::vector<std::int64_t> different;
  for (std::int64_t i = 0; i < count; ++i) {
    const Tensor row = output[i];
    // Rows that no run ever writes would agree with each other.
    if (is_poison(bytes_of(row)[0]) && std::ranges::all_of(bytes_of(row), is_poison)) {
      return fmt::format("token {} was not written", rows[i]);
    }
    if (std::memcmp(row.data, first_output_[rows[i]].data, row.num_bytes()) != 0) {
      different.push_back(i);
    }
  }
  if (different.empty()) return std::nullopt;
  const std::int64_t token = rows[different.front()];
  const reference::Error error =
      reference::relative_error(reference::read_values(output[different.front()]),
                                reference::read_values(first_output_[token]));
  return fmt::format("{} of {} rows differ; the first is token {}, by {:.1e} relative",
                     different.size(), count, token, error.batch);
}

}  // namespace moefuse::cli
