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
  // Of the codes: of all and of each half. The weights' offsets multiply these.
  std::array<float, 3> sums;
  // Of the negated codes: of all, of each half and of each quarter, as the instruction set adds
  // them up. The weights' zeros multiply these.
  std::array<std::uint32_t, 7> negated_sums;
  // The rest is filled in only where products are added in 16 bits.
  std::array<std::uint8_t, kGroupSize> magnitudes;
  // The most that the magnitudes in one such sum come to, over the whole group and over a half.
  std::array<std::uint16_t, 2> loads;
};

// Memory for rows of groups. Like a `RowStore`, it only grows.
class Int8Store {
 public:
  void reset(std::int64_t rows, std::int64_t groups_in_row) {
    groups_in_row_ = groups_in_row;
    if (std::ssize(memory_) >= rows * groups_in_row) return;
    memory_ = std::vector<Int8Group>();
    memory_.resize(rows * groups_in_row);
  }
  Int8Group* operator[](std::int64_t row) { return memory_.data() + row * groups_in_row_; }

 private:
  std::vector<Int8Group> memory_;
  std::int64_t groups_in_row_ = 0;
};

// Up to `kMaxInputs` rows.
using Int8Inputs = std::span<const Int8Group* const>;

// Rounds whole groups of `values`.
void quantise(std::span<const float> values, Int8Group* groups);

// Fills in a group's sums, from its codes.
void set_sums(Int8Group& group);

// out[i][n] = dot(inputs[i], weights[first_row + n]), on the calling thread, for a width of `out`
// that is a multiple of 32. Each result's bits depend on its own two rows alone.
void multiply_int8(const Weights& weights, std::int64_t first_row, Int8Inputs inputs,
                   const Rows& out);

}  // namespace moefuse::cpu
