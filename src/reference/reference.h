// The float64 oracle. It takes CPU tensors, and shares no arithmetic with src/math.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/parts.h"

namespace moefuse::reference {

// Row-major.
template <typename T>
struct Matrix {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::vector<T> values = {};

  Matrix() = default;
  Matrix(std::int64_t num_rows, std::int64_t num_columns)
      : rows(num_rows), columns(num_columns), values(num_rows * num_columns) {}
  T& operator()(std::int64_t row, std::int64_t column) { return values[row * columns + column]; }
  const T& operator()(std::int64_t row, std::int64_t column) const {
    return values[row * columns + column];
  }
  std::span<T> row(std::int64_t index) {
    return std::span(values).subspan(index * columns, columns);
  }
  std::span<const T> row(std::int64_t index) const {
    return std::span(values).subspan(index * columns, columns);
  }
};

using Values = Matrix<double>;
using Ids = Matrix<std::int64_t>;

// A tensor of rank 2, or of rank 1 as one row.
Values read_values(const Tensor& tensor);
Ids read_ids(const Tensor& tensor);
// What one expert's codes stand for.
Values weights_of(const Projection& projection, int expert);

Values logits(const LayerSpec& spec, const Values& x);
// Of a `selection_bias` with rows, it takes the first.
Ids choose(const Values& logits, const Routing& routing,
           const std::optional<Tensor>& selection_bias);
// The weights of `ids`, which may be a back end's choice.
Values weigh(const Values& logits, const Routing& routing, const Ids& ids);
// The same, times each expert's scale.
Values weigh(const Values& logits, const LayerSpec& spec, const Ids& ids);
// Each token's row of `table`, or ids of -1 for a token outside it.
Ids look_up_experts(const Tensor& table, std::span<const std::int64_t> token_ids);

enum class Activations : std::uint8_t {
  kExact,
  // Rounds where the GPU's FP8 path does: the input and the intermediate to e4m3, for each token
  // in groups of 128 with the scale max(|group|, 1e-30) / 448, and each expert's output to BF16.
  // Experts that keep 16-bit activations there stay exact.
  kFp8,
  // Rounds where the CPU does: the input of each projection whose weights are in a GGUF format, to
  // integers from -127 to 127, in groups of 32 with the scale max(|group|, 1e-30) / 127.
  kInt8,
};

Values experts(const ExpertsSpec& spec, const Values& x, const Ids& ids, const Values& weights,
               Activations activations);
// The whole layer, going on from the choice `ids`.
Values layer(const LayerSpec& spec, const Values& x, const Ids& ids, Activations activations,
             const std::optional<Values>& router_input = {});

}  // namespace moefuse::reference
