// Joins the matrices of a bank of experts into the tensors of an `ExpertsSpec`.
#pragma once

#include <optional>
#include <vector>

#include "checkpoint/loader/matrix.h"
#include "moefuse/distributed.h"

namespace moefuse::checkpoint {

struct StoredExperts {
  // Each expert's in turn: its gate and its up, or one matrix.
  std::vector<Matrix> gate_up = {};
  std::vector<Matrix> down = {};
  bool is_stacked = false;
  bool interleaved = false;
};

// The tensors of the experts in `own`, or without a device their shapes. A width that the back ends
// do not take is padded with rows of zeros, whose activation is zero. The spec's form is the same
// for any `own`.
ExpertsSpec load_experts(const StoredExperts& experts, ExpertRange own,
                         std::optional<Device> device);

// A quantised matrix's weights in F32, on the CPU.
Tensor decode(const Matrix& matrix);

}  // namespace moefuse::checkpoint
