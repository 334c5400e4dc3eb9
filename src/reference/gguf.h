// GGUF's block formats, one weight at a time.
#pragma once

#include <cstdint>
#include <span>

#include "moefuse/tensor.h"

namespace moefuse::reference {

void read_gguf_row(const Tensor& tensor, std::int64_t row, std::span<double> values);

}  // namespace moefuse::reference
