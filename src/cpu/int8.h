// Activations at 8 bits, and their products with weights in GGUF's formats.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/gemm.h"
#include "cpu/simd/rows.h"

namespace moefuse::cpu {

inline constexpr int kGroupSize = 32;

// Adjacent values of one row, each `scale * code`.
struct Int8Group {
  std::array<std::int8_t, kGroupSize> codes;
  float scale;
  // Of the codes, and of each half of them. The weights' offsets multiply these.
  float sum;
  std::array<float, 2> half_sums;
};

// Up to `kMaxInputs` rows: the first group of each, then the second, which is how they are read.
struct Int8Batch {
  Int8Group* groups = nullptr;
  std::int64_t rows = 0;

  Int8Group* at_column(std::int64_t column) const { return groups + column / kGroupSize * rows; }
};

// Memory for batches. Like a `RowStore`, it only grows.
class Int8Store {
 public:
  void reset(std::int64_t rows, std::int64_t groups_in_row) {
    groups_in_row_ = groups_in_row;
    if (std::ssize(memory_) >= rows * groups_in_row) return;
    memory_ = std::vector<Int8Group>();
    memory_.resize(rows * groups_in_row);
  }
  Int8Batch batch(std::int64_t first_row, std::int64_t rows) {
    return {memory_.data() + first_row * groups_in_row_, rows};
  }

 private:
  std::vector<Int8Group> memory_;
  std::int64_t groups_in_row_ = 0;
};

// Rounds whole groups of `values` into one row of `batch`, from `first_column` on.
void quantise(std::span<const float> values, const Int8Batch& batch, std::int64_t row,
              std::int64_t first_column);

// out[i][n] = dot(inputs[i], weights[first_row + n]), on the calling thread, for a width of `out`
// that is a multiple of 32. Each result's bits depend on its own two rows alone.
void multiply_int8(const Weights& weights, std::int64_t first_row, const Int8Batch& inputs,
                   const Rows& out);

}  // namespace moefuse::cpu
