#include "cpu/experts.h"

#include <algorithm>
#include <array>

#include "cpu/gemm.h"
#include "cpu/ops.h"
#include "cpu/parallel.h"

namespace moefuse::cpu {
namespace {

// A task writes some columns of one batch: whole panels, groups and cache lines.
constexpr std::int64_t kNarrowestTask = 96;
constexpr std::int64_t kWidestTask = 4 * kNarrowestTask;
static_assert(kNarrowestTask % kPanelRows == 0 && kNarrowestTask % kGroupSize == 0);
// What a thread keeps on its stack between the first projection and the activation.
constexpr std::int64_t kStagedFloats = 2 * kMaxInputs * kNarrowestTask;

// Calls `body(batch, first_column, columns)`. Wide tasks read long streams, which memory serves
// faster, but one token or one crowded expert must still keep every thread busy.
template <typename Body>
void for_each_task(std::int64_t batches, std::int64_t width, const Body& body) {
  constexpr std::int64_t kTasksForThread = 16;
  std::int64_t columns = kWidestTask;
  while (columns > kNarrowestTask && batches * width < columns * kTasksForThread * thread_count())
    columns /= 2;
  const std::int64_t tasks = ceil_div(width, columns);
  parallel_sweep(batches * tasks, [&](std::int64_t task) {
    const std::int64_t first = task % tasks * columns;
    body(task / tasks, first, std::min(columns, width - first));
  });
}

Weights weights_of(const Projection& projection, int expert) {
  const auto start_of = [&](const Tensor& all) {
    return static_cast<const std::byte*>(all.data) + expert * all.strides[0] * size_of(all.dtype);
  };
  const bool transposed = is_transposed(projection.weights);
  Weights weights{.data = start_of(projection.weights),
                  .dtype = projection.weights.dtype,
                  .columns = projection.columns(),
                  .stride = projection.weights.strides[transposed ? 2 : 1],
                  .transposed = transposed};
  if (projection.scales && projection.block) {
    weights.scales = start_of(*projection.scales);
    weights.scale_stride = projection.scales->strides[1];
    weights.scale_dtype = projection.scales->dtype;
    weights.block = *projection.block;
  }
  if (projection.zero_points) {
    weights.zero_points = reinterpret_cast<const std::uint8_t*>(start_of(*projection.zero_points));
  }
  return weights;
}

// On the sums, so that no weight is rounded. Two scales are for columns that alternate.
void apply_global_scale(const std::optional<Tensor>& scales, int expert, const Rows& rows) {
  if (!scales) return;
  const float* own = row_of<float>(*scales, expert);
  const std::array factors = {own[0], own[scales->shape[1] - 1]};
  for (std::int64_t row = 0; row < rows.count; ++row) {
    for (std::int64_t i = 0; i < rows.width; ++i) rows[row][i] *= factors[i % 2];
  }
}

void add_bias(const std::optional<Tensor>& biases, int expert, std::int64_t first_column,
              const Rows& rows) {
  if (!biases) return;
  std::array<float, 2 * kWidestTask> bias;
  load_row(*biases, expert, first_column, std::span(bias).first(rows.width));
  for (std::int64_t row = 0; row < rows.count; ++row) {
    for (std::int64_t i = 0; i < rows.width; ++i) rows[row][i] += bias[i];
  }
}

// Writes rows of `weights` from `first_row` on, times row `row_of_input(i)` of `floats` or of
// `groups`, to row i of `out`.
void multiply_rows(const Weights& weights, std::int64_t first_row, const Rows& floats,
                   Int8Store& groups, const auto& row_of_input, const Rows& out) {
  if (is_gguf(weights.dtype)) {
    std::array<const Int8Group*, kMaxInputs> inputs;
    for (std::int64_t i = 0; i < out.count; ++i) inputs[i] = groups[row_of_input(i)];
    multiply_int8(weights, first_row, std::span(inputs).first(out.count), out);
  } else {
    std::array<const float*, kMaxInputs> inputs;
    for (std::int64_t i = 0; i < out.count; ++i) inputs[i] = floats[row_of_input(i)].data();
    multiply(
        {weights, first_row, out.width, std::span(inputs).first(out.count), out.data, out.stride});
  }
}

// How many groups a row has at 8 bits, or 0 if its projection takes FP32.
std::int64_t groups_for(const Projection& projection) {
  return is_gguf(projection.weights.dtype) ? projection.columns() / kGroupSize : 0;
}

}  // namespace

std::int64_t ExpertPass::bytes_per_slot(const Bank& bank) {
  const std::int64_t floats = 4 * kLineFloats + bank.hidden_width() +
                              (is_gguf(bank.down.weights.dtype) ? 0 : bank.expert_width());
  const std::int64_t groups = groups_for(bank.up) + groups_for(bank.down);
  return floats * std::int64_t{sizeof(float)} + groups * std::int64_t{sizeof(Int8Group)};
}

void ExpertPass::run(const Bank& bank, const Rows& x, std::span<const Slot> slots) {
  slots_ = slots;
  slots_per_token_ = std::ssize(slots) / x.count;
  x_ = x;
  group_by_expert(bank);
  const std::int64_t rows = std::ssize(token_of_row_);
  hidden_ = hidden_store_.take(is_gguf(bank.down.weights.dtype) ? 0 : rows, bank.expert_width());
  outputs_ = output_store_.take(rows, bank.hidden_width());
  int8_x_.reset(x.count, groups_for(bank.up));
  int8_hidden_.reset(rows, groups_for(bank.down));

  if (is_gguf(bank.up.weights.dtype)) {
    parallel_for(x.count, kTokenGrain, [&](std::int64_t t) { quantise(x[t], int8_x_[t]); });
  }
  for_each_task(std::ssize(batches_), hidden_.width, [&](auto batch, auto first, auto columns) {
    const std::int64_t step =
        2 * columns * batches_[batch].size <= kStagedFloats ? columns : kNarrowestTask;
    for (std::int64_t done = 0; done < columns; done += step) {
      project_up(bank, batches_[batch], first + done, std::min(step, columns - done));
    }
  });
  for_each_task(std::ssize(batches_), outputs_.width, [&](auto batch, auto first, auto columns) {
    project_down(bank, batches_[batch], first, columns);
  });
  parallel_for(outputs_.count - first_identity_row_, kTokenGrain, [&](std::int64_t i) {
    const std::int64_t row = first_identity_row_ + i;
    std::ranges::copy(x[token_of_row_[row]], outputs_[row].begin());
  });
  if (bank.weight_on_input) std::fill_n(weight_of_row_.begin(), first_identity_row_, 1.0F);
}

// A counting sort.
void ExpertPass::group_by_expert(const Bank& bank) {
  std::array<std::int64_t, kMaxExperts> counts{};
  for (const Slot& slot : slots_) {
    if (slot.expert != Slot::kSkipped) ++counts[slot.expert];
  }
  std::array<std::int64_t, kMaxExperts> next_row;
  std::int64_t rows = 0;
  batches_.clear();
  for (int expert = 0; expert < bank.num_experts(); ++expert) {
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
  for (int i = 0; i < bank.identity_experts; ++i) {
    next_row[bank.num_experts() + i] = rows;
    rows += counts[bank.num_experts() + i];
  }
  row_of_slot_.resize(slots_.size());
  weight_of_row_.resize(rows);
  token_of_row_.resize(rows);
  for (std::int64_t i = 0; i < std::ssize(slots_); ++i) {
    if (slots_[i].expert == Slot::kSkipped) continue;
    row_of_slot_[i] = next_row[slots_[i].expert]++;
    token_of_row_[row_of_slot_[i]] = i / slots_per_token_;
    weight_of_row_[row_of_slot_[i]] = slots_[i].weight;
  }
}

void ExpertPass::project_up(const Bank& bank, const Batch& batch, std::int64_t first_column,
                            std::int64_t columns) {
  // A token's row holds its gate and up values, in halves or interleaved as the weights are.
  const std::int64_t stride = 2 * columns;
  alignas(64) std::array<float, kStagedFloats> storage;
  const std::int64_t step = bank.interleaved ? 2 : 1;
  const auto project = [&](const Projection& projection, float* out) {
    const Rows rows{out, batch.size, step * columns, stride};
    multiply_rows(
        weights_of(projection, batch.expert), step * first_column, x_, int8_x_,
        [&](std::int64_t i) { return token_of_row_[batch.first + i]; }, rows);
    apply_global_scale(projection.global_scale, batch.expert, rows);
    // The product is linear, so the input's weight can wait until now.
    for (std::int64_t row = 0; bank.weight_on_input && row < rows.count; ++row) {
      for (float& value : rows[row]) value *= weight_of_row_[batch.first + row];
    }
    add_bias(projection.bias, batch.expert, step * first_column, rows);
  };
  const std::int64_t first_up = bank.interleaved ? 1 : bank.activation.has_gate() ? columns : 0;
  project(bank.interleaved ? *bank.interleaved : bank.gate, storage.data());
  if (first_up == columns) project(bank.up, &storage[first_up]);
  for (std::int64_t row = 0; row < batch.size; ++row) {
    const float* values = &storage[row * stride];
    std::array<float, kWidestTask> unrounded;
    const bool is_rounded = is_gguf(bank.down.weights.dtype);
    const std::span<float> hidden = is_rounded
                                        ? std::span(unrounded).first(columns)
                                        : hidden_[batch.first + row].subspan(first_column, columns);
    activate_row(bank.activation, values, values + first_up, step, hidden);
    if (is_rounded) quantise(hidden, int8_hidden_[batch.first + row] + first_column / kGroupSize);
  }
}

void ExpertPass::project_down(const Bank& bank, const Batch& batch, std::int64_t first_column,
                              std::int64_t columns) {
  const Rows out{&outputs_[batch.first][first_column], batch.size, columns, outputs_.stride};
  multiply_rows(
      weights_of(bank.down, batch.expert), first_column, hidden_, int8_hidden_,
      [&](std::int64_t i) { return batch.first + i; }, out);
  apply_global_scale(bank.down.global_scale, batch.expert, out);
  add_bias(bank.down.bias, batch.expert, first_column, out);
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
