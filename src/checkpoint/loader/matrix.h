// Finds a matrix in whichever form it was written. Its tensors tell the format, by `kFormats`.
#pragma once

#include <optional>

#include "checkpoint/families/quantisation.h"
#include "checkpoint/loader/module.h"
#include "checkpoint/loader/plane.h"

namespace moefuse::checkpoint {

// What config.json and the family's names say of a matrix.
struct MatrixShape {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  // The rows are the gate's and up's.
  bool is_joined = false;
  // Unless it is packed under another name, it is stored [columns, rows], and so are its scales.
  bool transposed = false;
  bool has_bias = false;
};

struct Matrix {
  MatrixShape shape;
  const Format* format = nullptr;
  Plane codes = {};
  std::optional<Plane> scales = {};
  // Nothing if they would all be in the middle of the codes' range.
  std::optional<Plane> zero_points = {};
  // These two are columns.
  std::optional<Plane> global_scale = {};
  std::optional<Plane> bias = {};
  // The weights that share a scale. A side of 0 is the whole axis.
  ScaleBlock block = {};
  Recipe recipe = {};
};

// Checks all of the module's tensors, and reads those that say how to take the rest.
Matrix take_matrix(const Module& module, const Quantisation& quantisation, MatrixShape shape);

// The sizes that go with `size` values, in blocks of `side`.
inline std::int64_t blocks_of(std::int64_t size, std::int64_t side) {
  return side == 0 ? 1 : (size + side - 1) / side;
}

}  // namespace moefuse::checkpoint
