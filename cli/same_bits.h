// Runs one input in many arrangements, and compares every row's bits with those of a first run.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "moefuse/layer.h"

namespace moefuse::cli {

// A packed copy of some rows of a CPU tensor.
Tensor gather_rows(const Tensor& matrix, std::span<const std::int64_t> rows);

class SameBits {
 public:
  // What differed, if anything.
  using Difference = std::optional<std::string>;

  // Makes the first run, of all of `x`, which is on the CPU.
  SameBits(const Layer& layer, Tensor x);

  // On the CPU.
  const Tensor& first_output() const { return first_output_; }

  Difference prefix(const Layer& layer, std::int64_t tokens) const;
  Difference each_alone(const Layer& layer, std::span<const std::int64_t> rows) const;
  Difference shuffled(const Layer& layer) const;

 private:
  Difference compare(const Tensor& output, std::span<const std::int64_t> rows) const;

  Tensor x_;
  Tensor device_x_;
  Tensor first_output_;
};

}  // namespace moefuse::cli
