#include "cpu/experts.h"

#include <algorithm>
#include <array>

#include "cpu/gemm.h"
#include "cpu/parallel.h"
#include "math/activation.h"

namespace moefuse::cpu {
namespace {

// The columns that one task writes. Tasks are small, so that one token, or one crowded expert,
// keeps every thread busy, and span whole cache lines, so that no two threads write to one.
constexpr std::int64_t kUpColumns = 48;
constexpr std::int64_t kDownColumns = 96;
static_assert(kUpColumns % kPanelRows == 0 && kUpColumns % kLineFloats == 0);
static_assert(kDownColumns % kPanelRows == 0 && kDownColumns % kLineFloats == 0);

// The up rows, and their scales, start in the middle of an expert's entry.
enum class Part : std::uint8_t { kFromStart, kFromMiddle };

const void* start_of(const Tensor& tensor, int expert, Part part) {
  const std::int64_t row = part == Part::kFromMiddle ? tensor.shape[1] / 2 : 0;
  const std::int64_t offset = expert * tensor.strides[0] + row * tensor.strides[1];
  return static_cast<const std::byte*>(tensor.data) + offset * size_of(tensor.dtype);
}

Weights weights_of(const Tensor& matrices, const std::optional<Tensor>& scales, int expert,
                   Part part = Part::kFromStart) {
  Weights weights{start_of(matrices, expert, part), matrices.dtype, matrices.shape[2],
                  matrices.strides[1]};
  if (scales) {
    weights.scales = static_cast<const float*>(start_of(*scales, expert, part));
    weights.scale_stride = scales->strides[1];
  }
  return weights;
}

void add_bias(const std::optional<Tensor>& biases, int expert, std::int64_t first_column,
              const Rows& rows) {
  if (!biases) return;
  std::array<float, std::max(kUpColumns, kDownColumns)> bias;
  load_row(*biases, expert, first_column, std::span(bias).first(rows.width));
  for (std::int64_t row = 0; row < rows.count; ++row) {
    for (std::int64_t i = 0; i < rows.width; ++i) rows[row][i] += bias[i];
  }
}

math::ActivationParams params_of(const Activation& activation) {
  return {activation.alpha, activation.up_bias, activation.clamp.has_value(),
          activation.clamp.value_or(0.0F), activation.clamp_after};
}

}  // namespace

std::int64_t ExpertPass::bytes_per_slot(const ExpertsSpec& spec) {
  const std::int64_t floats = 4 * kLineFloats + spec.hidden_width() + spec.expert_width();
  return floats * std::int64_t{sizeof(float)};
}

void ExpertPass::run(const ExpertsSpec& spec, const Rows& x, std::span<const Slot> slots) {
  slots_ = slots;
  slots_per_token_ = std::ssize(slots) / x.count;
  group_by_expert(spec.num_experts(), x);
  hidden_ = hidden_store_.take(std::ssize(input_of_row_), spec.expert_width());
  outputs_ = output_store_.take(std::ssize(input_of_row_), spec.hidden_width());

  const std::int64_t up_tasks = ceil_div(hidden_.width, kUpColumns);
  parallel_for(std::ssize(batches_) * up_tasks, 1, [&](std::int64_t task) {
    project_up(spec, batches_[task / up_tasks], task % up_tasks * kUpColumns);
  });
  const std::int64_t down_tasks = ceil_div(outputs_.width, kDownColumns);
  parallel_for(std::ssize(batches_) * down_tasks, 1, [&](std::int64_t task) {
    project_down(spec, batches_[task / down_tasks], task % down_tasks * kDownColumns);
  });
}

// A counting sort.
void ExpertPass::group_by_expert(int num_experts, const Rows& x) {
  std::array<std::int64_t, kMaxExperts> counts{};
  for (const Slot& slot : slots_) {
    if (slot.expert != Slot::kSkipped) ++counts[slot.expert];
  }
  std::array<std::int64_t, kMaxExperts> next_row;
  std::int64_t rows = 0;
  batches_.clear();
  for (int expert = 0; expert < num_experts; ++expert) {
    next_row[expert] = rows;
    // Even batches, since a short last one would read all the weights for a few rows.
    std::int64_t left = counts[expert];
    for (std::int64_t parts = ceil_div(left, kMaxInputs); parts > 0; --parts) {
      const std::int64_t size = left / parts;
      batches_.push_back({expert, rows, size});
      rows += size;
      left -= size;
    }
  }
  row_of_slot_.resize(slots_.size());
  input_of_row_.resize(rows);
  for (std::int64_t i = 0; i < std::ssize(slots_); ++i) {
    if (slots_[i].expert == Slot::kSkipped) continue;
    row_of_slot_[i] = next_row[slots_[i].expert]++;
    input_of_row_[row_of_slot_[i]] = x[i / slots_per_token_].data();
  }
}

void ExpertPass::project_up(const ExpertsSpec& spec, const Batch& batch,
                            std::int64_t first_column) const {
  const std::int64_t columns = std::min(kUpColumns, hidden_.width - first_column);
  const auto inputs = std::span(input_of_row_).subspan(batch.first, batch.size);
  const auto project = [&](Part part, std::int64_t first_bias, float* out) {
    multiply({weights_of(spec.gate_up, spec.gate_up_scale, batch.expert, part), first_column,
              columns, inputs, out, kUpColumns});
    const Rows rows{out, batch.size, columns, kUpColumns};
    add_bias(spec.gate_up_bias, batch.expert, first_bias + first_column, rows);
    return rows;
  };
  std::array<std::array<float, kMaxInputs * kUpColumns>, 2> storage;
  const Rows gate = project(Part::kFromStart, 0, storage[0].data());
  const Rows up = project(Part::kFromMiddle, hidden_.width, storage[1].data());

  const math::ActivationParams params = params_of(spec.activation);
  for (std::int64_t row = 0; row < batch.size; ++row) {
    const std::span<float> hidden = hidden_[batch.first + row].subspan(first_column);
    for (std::int64_t i = 0; i < columns; ++i) {
      hidden[i] = math::activate(gate[row][i], up[row][i], params);
    }
  }
}

void ExpertPass::project_down(const ExpertsSpec& spec, const Batch& batch,
                              std::int64_t first_column) const {
  std::array<const float*, kMaxInputs> inputs;
  for (std::int64_t row = 0; row < batch.size; ++row)
    inputs[row] = hidden_[batch.first + row].data();
  const Rows out{&outputs_[batch.first][first_column], batch.size,
                 std::min(kDownColumns, outputs_.width - first_column), outputs_.stride};
  multiply({weights_of(spec.down, spec.down_scale, batch.expert), first_column, out.width,
            std::span(inputs).first(batch.size), out.data, out.stride});
  add_bias(spec.down_bias, batch.expert, first_column, out);
}

void ExpertPass::add_outputs(std::int64_t token, std::span<float> sum) const {
  for (std::int64_t i = token * slots_per_token_; i < (token + 1) * slots_per_token_; ++i) {
    const Slot slot = slots_[i];
    if (slot.expert == Slot::kSkipped) continue;
    const std::span<const float> output = outputs_[row_of_slot_[i]];
    for (std::size_t h = 0; h < sum.size(); ++h) sum[h] += slot.weight * output[h];
  }
}

}  // namespace moefuse::cpu
