#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "reference/numbers.h"
#include "reference/reference.h"

namespace moefuse::reference {
namespace {

// Below this many multiplications, waking threads costs more than it saves.
constexpr std::int64_t kParallelWork = std::int64_t{1} << 20;

// Separate partial sums let the compiler use vectors.
double dot(std::span<const double> a, std::span<const double> b) {
  std::array<double, 8> sums{};
  std::size_t i = 0;
  for (; i + sums.size() <= a.size(); i += sums.size()) {
#pragma omp simd
    for (std::size_t j = 0; j < sums.size(); ++j) sums[j] += a[i + j] * b[i + j];
  }
  for (; i < a.size(); ++i) sums[0] += a[i] * b[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

std::span<double> block_of(std::span<double> row, std::size_t begin) {
  return row.subspan(begin, std::min<std::size_t>(kScaleBlock, row.size() - begin));
}

// x @ (weight * scale).T + bias
Values linear(const Values& x, const Tensor& weight, const std::optional<Tensor>& scale,
              const std::optional<Tensor>& bias) {
  const Values scales = scale ? read_values(*scale) : Values();
  const Values biases = bias ? read_values(*bias) : Values(1, weight.shape[0]);
  Values y(x.rows, weight.shape[0]);
#pragma omp parallel if (x.rows * weight.num_elements() >= kParallelWork)
  {
    std::vector<double> row(x.columns);
#pragma omp for
    for (std::int64_t n = 0; n < y.columns; ++n) {
      read_row(weight, n, row);
      for (std::int64_t block = 0; block < scales.columns; ++block) {
        const double multiplier = scales(n / kScaleBlock, block);
        for (double& value : block_of(row, block * kScaleBlock)) value *= multiplier;
      }
      for (std::int64_t t = 0; t < x.rows; ++t) y(t, n) = dot(row, x.row(t)) + biases(0, n);
    }
  }
  return y;
}

void quantise(Values& x) {
  for (std::int64_t t = 0; t < x.rows; ++t) {
    for (std::int64_t i = 0; i < x.columns; i += kScaleBlock) quantise_group(block_of(x.row(t), i));
  }
}

double activate(double gate, double up, const Activation& activation) {
  const double bound = activation.clamp.value_or(INFINITY);
  const auto swish = [&](double g) { return g / (1 + std::exp(-activation.alpha * g)); };
  const double gated =
      activation.clamp_after ? std::min(swish(gate), bound) : swish(std::min(gate, bound));
  return gated * (std::clamp(up, -bound, bound) + activation.up_bias);
}

// Part `part` of `parts` equal ones, of one expert's entry in `tensor`.
std::optional<Tensor> part_of(const std::optional<Tensor>& tensor, int expert, int part,
                              int parts) {
  if (!tensor) return std::nullopt;
  const std::int64_t size = tensor->shape[1] / parts;
  return (*tensor)[expert].slice(0, part * size, (part + 1) * size);
}

Values run_expert(const ExpertsSpec& spec, int expert, const Values& x, bool quantised) {
  const auto gate_or_up = [&](int half) {
    const std::int64_t width = spec.expert_width();
    return linear(x, spec.gate_up[expert].slice(0, half * width, (half + 1) * width),
                  part_of(spec.gate_up_scale, expert, half, 2),
                  part_of(spec.gate_up_bias, expert, half, 2));
  };
  const Values gate = gate_or_up(0);
  const Values up = gate_or_up(1);
  Values hidden(gate.rows, gate.columns);
  for (std::size_t i = 0; i < hidden.values.size(); ++i) {
    hidden.values[i] = activate(gate.values[i], up.values[i], spec.activation);
  }
  if (quantised) quantise(hidden);
  Values y = linear(hidden, spec.down[expert], part_of(spec.down_scale, expert, 0, 1),
                    part_of(spec.down_bias, expert, 0, 1));
  if (quantised) {
    for (double& value : y.values) value = round_to_bf16(value);
  }
  return y;
}

struct Use {
  std::int64_t token;
  double weight;
};

std::vector<std::vector<Use>> uses_by_expert(const Ids& ids, const Values& weights, int count) {
  std::vector<std::vector<Use>> uses(count);
  for (std::int64_t token = 0; token < ids.rows; ++token) {
    for (std::int64_t slot = 0; slot < ids.columns; ++slot) {
      const std::int64_t id = ids(token, slot);
      if (id >= 0 && id < count) uses[id].push_back({token, weights(token, slot)});
    }
  }
  return uses;
}

}  // namespace

Values logits(const LayerSpec& spec, const Values& x) {
  return linear(x, spec.router_weight, std::nullopt, spec.logit_bias);
}

Values experts(const ExpertsSpec& spec, const Values& x, const Ids& ids, const Values& weights,
               Activations activations) {
  const bool quantised = activations == Activations::kFp8 && spec.gate_up.dtype == DType::kF8E4M3;
  Values input = x;
  if (quantised) quantise(input);

  Values out(x.rows, x.columns);
  const auto all_uses = uses_by_expert(ids, weights, spec.num_experts());
  for (int expert = 0; expert < spec.num_experts(); ++expert) {
    const std::vector<Use>& uses = all_uses[expert];
    if (uses.empty()) continue;
    Values gathered(std::ssize(uses), x.columns);
    for (std::int64_t i = 0; i < gathered.rows; ++i) {
      std::copy_n(input.row(uses[i].token).begin(), x.columns, gathered.row(i).begin());
    }
    const Values y = run_expert(spec, expert, gathered, quantised);
    for (std::int64_t i = 0; i < y.rows; ++i) {
      for (std::int64_t h = 0; h < y.columns; ++h)
        out(uses[i].token, h) += uses[i].weight * y(i, h);
    }
  }
  return out;
}

Values layer(const LayerSpec& spec, const Values& x, const Ids& ids, Activations activations) {
  const Values weights = weigh(logits(spec, x), spec.routing, ids);
  Values out = experts(spec.experts, x, ids, weights, activations);
  if (spec.shared) {
    Values ones(x.rows, 1);
    std::fill(ones.values.begin(), ones.values.end(), 1.0);
    const Values shared = experts(*spec.shared, x, Ids(x.rows, 1), ones, activations);
    for (std::size_t i = 0; i < out.values.size(); ++i) out.values[i] += shared.values[i];
  }
  return out;
}

}  // namespace moefuse::reference
