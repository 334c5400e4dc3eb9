// The one matrix product behind the router and the experts' projections.
#pragma once

#include <cstdint>
#include <span>

#include "cpu/formats/weights.h"

namespace moefuse::cpu {

// The most inputs that one call takes. Their running sums and one panel stay in cache.
inline constexpr int kMaxInputs = 64;
// Calls whose row count is a multiple of this waste no work.
inline constexpr int kPanelRows = 12;

struct Product {
  Weights weights;
  std::int64_t first_row = 0;
  std::int64_t num_rows = 0;
  // Each starts on a cache line.
  std::span<const float* const> inputs;
  float* out = nullptr;
  std::int64_t out_stride = 0;
};

// out[i * out_stride + n] = dot(inputs[i], weights[first_row + n]), on the calling thread.
// Each result's bits depend on its own two rows alone.
void multiply(const Product& product);

}  // namespace moefuse::cpu
