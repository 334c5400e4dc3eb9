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

Weights weights_of(const Tensor& matrices, const std::optional<Tensor>& scales,
                   const std::optional<ScaleBlock>& block, int expert,
                   Part part = Part::kFromStart) {
  const bool transposed = is_transposed(matrices);
  Weights weights{.data = start_of(matrices, expert, part),
                  .dtype = matrices.dtype,
                  .columns = matrices.shape[2] * values_per_element(matrices.dtype),
                  .stride = matrices.strides[transposed ? 2 : 1],
                  .transposed = transposed};
  if (scales && block) {
    weights.scales = start_of(*scales, expert, part);
    weights.scale_stride = scales->strides[1];
    weights.scale_dtype = scales->dtype;
    weights.block = *block;
  }
  return weights;
}

void add_bias(const std::optional<Tensor>& biases, int expert, std::int64_t first_column,
              const Rows& rows) {
  if (!biases) return;
  std::array<float, std::max(2 * kUpColumns, kDownColumns)> bias;
  load_row(*biases, expert, first_column, std::span(bias).first(rows.width));
  for (std::int64_t row = 0; row < rows.count; ++row) {
    for (std::int64_t i = 0; i < rows.width; ++i) rows[row][i] += bias[i];
  }
}

// Gate and up values lie `step` apart.
void activate(const Activation& activation, const float* gates, const float* ups, std::size_t step,
              std::span<float> hidden) {
  const auto apply = [&](const auto& function) {
    for (std::size_t i = 0; i < hidden.size(); ++i)
      hidden[i] = function(gates[i * step], ups[i * step]);
  };
  const math::ActivationParams params = {activation.alpha, activation.up_bias,
                                         activation.clamp.has_value(),
                                         activation.clamp.value_or(0.0F), activation.clamp_after};
  const float gate_cap = activation.gate_cap.value_or(0.0F);
  const float up_cap = activation.up_cap.value_or(0.0F);
  switch (activation.kind) {
    case ActivationKind::kSwiGlu:
      return apply([&](float gate, float up) { return math::activate(gate, up, params); });
    case ActivationKind::kGeGlu:
      return apply([](float gate, float up) { return math::gelu(gate) * up; });
    case ActivationKind::kGeGluTanh:
      return apply([](float gate, float up) { return math::gelu_tanh(gate) * up; });
    case ActivationKind::kRelu2:
      return apply([](float /*gate*/, float up) { return math::relu_squared(up); });
    case ActivationKind::kSitu:
      return apply([&](float gate, float up) { return math::situ(gate, up, gate_cap, up_cap); });
  }
}

}  // namespace

std::int64_t ExpertPass::bytes_per_slot(const ExpertsSpec& spec) {
  const std::int64_t floats = 4 * kLineFloats + spec.hidden_width() + spec.expert_width();
  return floats * std::int64_t{sizeof(float)};
}

void ExpertPass::run(const ExpertsSpec& spec, const Rows& x, std::span<const Slot> slots) {
  slots_ = slots;
  slots_per_token_ = std::ssize(slots) / x.count;
  group_by_expert(spec, x);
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
  parallel_for(outputs_.count - first_identity_row_, kTokenGrain, [&](std::int64_t i) {
    const std::int64_t row = first_identity_row_ + i;
    std::copy_n(input_of_row_[row], outputs_.width, outputs_[row].data());
  });
  if (spec.weight_on_input) std::fill_n(weight_of_row_.begin(), first_identity_row_, 1.0F);
}

// A counting sort.
void ExpertPass::group_by_expert(const ExpertsSpec& spec, const Rows& x) {
  std::array<std::int64_t, kMaxExperts> counts{};
  for (const Slot& slot : slots_) {
    if (slot.expert != Slot::kSkipped) ++counts[slot.expert];
  }
  std::array<std::int64_t, kMaxExperts> next_row;
  std::int64_t rows = 0;
  batches_.clear();
  for (int expert = 0; expert < spec.num_experts(); ++expert) {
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
  first_identity_row_ = rows;
  for (int i = 0; i < spec.identity_experts; ++i) {
    next_row[spec.num_experts() + i] = rows;
    rows += counts[spec.num_experts() + i];
  }
  row_of_slot_.resize(slots_.size());
  weight_of_row_.resize(rows);
  input_of_row_.resize(rows);
  for (std::int64_t i = 0; i < std::ssize(slots_); ++i) {
    if (slots_[i].expert == Slot::kSkipped) continue;
    row_of_slot_[i] = next_row[slots_[i].expert]++;
    input_of_row_[row_of_slot_[i]] = x[i / slots_per_token_].data();
    weight_of_row_[row_of_slot_[i]] = slots_[i].weight;
  }
}

void ExpertPass::project_up(const ExpertsSpec& spec, const Batch& batch,
                            std::int64_t first_column) const {
  const std::int64_t columns = std::min(kUpColumns, hidden_.width - first_column);
  const auto inputs = std::span(input_of_row_).subspan(batch.first, batch.size);
  // A token's row holds its gate and up values, in halves or interleaved as the weights are.
  constexpr std::int64_t kStride = 2 * kUpColumns;
  std::array<float, kMaxInputs * kStride> storage;
  const std::int64_t step = spec.interleaved ? 2 : 1;
  const auto project = [&](Part part, std::int64_t first_bias, float* out) {
    const Rows rows{out, batch.size, step * columns, kStride};
    multiply({weights_of(spec.gate_up, spec.gate_up_scale, gate_up_block(spec), batch.expert, part),
              step * first_column, rows.width, inputs, out, kStride});
    // The product is linear, so the input's weight can wait until now.
    for (std::int64_t row = 0; spec.weight_on_input && row < rows.count; ++row) {
      for (float& value : rows[row]) value *= weight_of_row_[batch.first + row];
    }
    add_bias(spec.gate_up_bias, batch.expert, first_bias + step * first_column, rows);
  };
  project(Part::kFromStart, 0, storage.data());
  std::int64_t first_up = step - 1;
  if (gate_up_parts(spec) == 2) {
    first_up = kUpColumns;
    project(Part::kFromMiddle, hidden_.width, &storage[first_up]);
  }
  for (std::int64_t row = 0; row < batch.size; ++row) {
    const float* values = &storage[row * kStride];
    activate(spec.activation, values, values + first_up, step,
             hidden_[batch.first + row].subspan(first_column, columns));
  }
}

void ExpertPass::project_down(const ExpertsSpec& spec, const Batch& batch,
                              std::int64_t first_column) const {
  std::array<const float*, kMaxInputs> inputs;
  for (std::int64_t row = 0; row < batch.size; ++row)
    inputs[row] = hidden_[batch.first + row].data();
  const Rows out{&outputs_[batch.first][first_column], batch.size,
                 std::min(kDownColumns, outputs_.width - first_column), outputs_.stride};
  multiply({weights_of(spec.down, spec.down_scale, down_block(spec), batch.expert), first_column,
            out.width, std::span(inputs).first(batch.size), out.data, out.stride});
  add_bias(spec.down_bias, batch.expert, first_column, out);
}

void ExpertPass::add_outputs(std::int64_t token, std::span<float> sum) const {
  for (std::int64_t i = token * slots_per_token_; i < (token + 1) * slots_per_token_; ++i) {
    if (slots_[i].expert == Slot::kSkipped) continue;
    const float weight = weight_of_row_[row_of_slot_[i]];
    const std::span<const float> output = outputs_[row_of_slot_[i]];
    for (std::size_t h = 0; h < sum.size(); ++h) sum[h] += weight * output[h];
  }
}

}  // namespace moefuse::cpu
