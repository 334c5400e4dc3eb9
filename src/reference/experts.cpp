#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/parts.h"
#include "core/threads.h"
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

std::span<double> block_of(std::span<double> row, std::size_t begin,
                           std::size_t size = kScaleBlock) {
  return row.subspan(begin, std::min(size, row.size() - begin));
}

// One matrix, and what makes weights of its codes.
struct Weights {
  Tensor codes;
  ScaleBlock block = {};
  Values scales = {};
  // What each block's zero point adds to a code.
  Values offsets = {};
};

void decode_row(const Weights& weights, std::int64_t n, std::span<double> row) {
  read_row(weights.codes, n, row);
  const auto [height, width] = weights.block;
  for (std::int64_t block = 0; block < weights.scales.columns; ++block) {
    const double offset = weights.offsets.rows > 0 ? weights.offsets(n / height, block) : 0;
    const double scale = weights.scales(n / height, block);
    for (double& value : block_of(row, block * width, width)) value = (value + offset) * scale;
  }
}

// x @ weights.T + bias
Values linear(const Values& x, const Weights& weights, const std::optional<Tensor>& bias) {
  const Tensor& weight = weights.codes;
  const Values biases = bias ? read_values(*bias) : Values(1, weight.shape[0]);
  Values y(x.rows, weight.shape[0]);
  const int threads = x.rows * weight.num_elements() >= kParallelWork ? thread_count() : 1;
  // Made here, because `std::bad_alloc` cannot leave a parallel loop.
  Values rows(threads, x.columns);
  with_team([&] {
#pragma omp parallel for num_threads(threads)
    for (std::int64_t n = 0; n < y.columns; ++n) {
      const std::span<double> row = rows.row(thread_index());
      decode_row(weights, n, row);
      for (std::int64_t t = 0; t < x.rows; ++t) y(t, n) = dot(row, x.row(t)) + biases(0, n);
    }
  });
  return y;
}

void quantise(Values& x) {
  for (std::int64_t t = 0; t < x.rows; ++t) {
    for (std::int64_t i = 0; i < x.columns; i += kScaleBlock) quantise_group(block_of(x.row(t), i));
  }
}

// What a projection with these weights gets in place of `x`.
Values input_for(const Tensor& weights, Values x, Activations activations) {
  constexpr std::size_t kGroup = 32;
  if (activations != Activations::kInt8 || !is_gguf(weights.dtype)) return x;
  for (std::size_t i = 0; i < x.values.size(); i += kGroup) {
    quantise_to_int8(block_of(x.values, i, kGroup));
  }
  return x;
}

double swiglu(double gate, double up, const Activation& activation) {
  const double bound = activation.clamp.value_or(INFINITY);
  const auto swish = [&](double g) { return g / (1 + std::exp(-activation.alpha * g)); };
  const double gated =
      activation.clamp_after ? std::min(swish(gate), bound) : swish(std::min(gate, bound));
  return gated * (std::clamp(up, -bound, bound) + activation.up_bias);
}

double activate(double gate, double up, const Activation& activation) {
  const auto capped = [](double value, std::optional<double> cap) {
    return cap ? *cap * std::tanh(value / *cap) : value;
  };
  switch (activation.kind) {
    case ActivationKind::kSwiGlu:
      break;
    case ActivationKind::kGeGlu:
      return gate * (1 + std::erf(gate / std::numbers::sqrt2)) / 2 * up;
    case ActivationKind::kGeGluTanh: {
      const double z = std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * std::pow(gate, 3));
      return gate * (1 + std::tanh(z)) / 2 * up;
    }
    case ActivationKind::kRelu2:
      return up < 0 ? 0 : up * up;
    case ActivationKind::kSitu:
      return capped(gate, activation.gate_cap) / (1 + std::exp(-gate)) *
             capped(up, activation.up_cap);
  }
  return swiglu(gate, up, activation);
}

Weights coded_weights(const Projection& projection, int expert) {
  Weights weights{projection.weights[expert], projection.block.value_or(ScaleBlock{})};
  if (projection.scales) weights.scales = read_values((*projection.scales)[expert]);
  if (projection.global_scale) {
    const double global = read_values((*projection.global_scale)[expert])(0, 0);
    for (double& scale : weights.scales.values) scale *= global;
  }
  if (projection.zero_points) {
    // Read as codes, a byte has lost 128 and a nibble 8.
    weights.offsets = read_values((*projection.zero_points)[expert]);
    for (double& offset : weights.offsets.values) offset = 8 - (offset + 128);
  }
  return weights;
}

Values project(const Values& x, const Projection& projection, int expert) {
  return linear(x, coded_weights(projection, expert),
                projection.bias ? std::optional((*projection.bias)[expert]) : std::nullopt);
}

// `x` is already what gate and up get, so that a weight on the input comes after its rounding.
Values run_expert(const Bank& bank, int expert, const Values& x, Activations activations) {
  const bool quantised = activations == Activations::kFp8 && bank.takes_fp8_activations();
  Values hidden = project(x, bank.up, expert);
  const Values gate = bank.activation.has_gate() ? project(x, bank.gate, expert) : hidden;
  for (std::size_t i = 0; i < hidden.values.size(); ++i) {
    hidden.values[i] = activate(gate.values[i], hidden.values[i], bank.activation);
  }
  if (quantised) quantise(hidden);
  Values y = project(input_for(bank.down.weights, hidden, activations), bank.down, expert);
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

// Each id's place among the experts that are held.
Ids places_of(Ids ids, const std::optional<Tensor>& expert_map) {
  if (!expert_map) return ids;
  const Ids map = read_ids(*expert_map);
  for (std::int64_t& id : ids.values) id = id >= 0 && id < map.columns ? map(0, id) : -1;
  return ids;
}

}  // namespace

Values weights_of(const Projection& projection, int expert) {
  const Weights weights = coded_weights(projection, expert);
  Values values(projection.rows(), projection.columns());
  for (std::int64_t n = 0; n < values.rows; ++n) decode_row(weights, n, values.row(n));
  return values;
}

Values logits(const LayerSpec& spec, const Values& x) {
  return linear(x, {spec.router_weight}, spec.logit_bias);
}

Values experts(const ExpertsSpec& spec, const Values& x, const Ids& ids, const Values& weights,
               Activations activations) {
  Values input = input_for(spec.gate_up, x, activations);
  const Bank bank(spec);
  if (activations == Activations::kFp8 && bank.takes_fp8_activations()) quantise(input);

  Values out(x.rows, x.columns);
  const int count = spec.num_experts() + spec.identity_experts;
  const auto all_uses = uses_by_expert(places_of(ids, spec.expert_map), weights, count);
  for (int expert = 0; expert < count; ++expert) {
    const std::vector<Use>& uses = all_uses[expert];
    if (uses.empty()) continue;
    const bool is_identity = expert >= spec.num_experts();
    Values gathered(std::ssize(uses), x.columns);
    for (std::int64_t i = 0; i < gathered.rows; ++i) {
      const double weight = spec.weight_on_input ? uses[i].weight : 1;
      for (std::int64_t h = 0; h < x.columns; ++h) {
        gathered(i, h) = weight * (is_identity ? x : input)(uses[i].token, h);
      }
    }
    const Values y = is_identity ? gathered : run_expert(bank, expert, gathered, activations);
    for (std::int64_t i = 0; i < y.rows; ++i) {
      const double weight = spec.weight_on_input ? 1 : uses[i].weight;
      for (std::int64_t h = 0; h < y.columns; ++h) out(uses[i].token, h) += weight * y(i, h);
    }
  }
  for (double& value : out.values) value *= spec.output_scale;
  return out;
}

Values layer(const LayerSpec& spec, const Values& x, const Ids& ids, Activations activations,
             const std::optional<Values>& router_input) {
  const Values weights = weigh(logits(spec, router_input.value_or(x)), spec, ids);
  Values out = experts(spec.experts, x, ids, weights, activations);
  if (spec.shared) {
    Values gates = spec.shared_gate ? linear(x, {*spec.shared_gate}, {}) : Values(x.rows, 1);
    for (double& gate : gates.values) gate = spec.shared_gate ? 1 / (1 + std::exp(-gate)) : 1;
    const Values shared = experts(*spec.shared, x, Ids(x.rows, 1), gates, activations);
    for (std::size_t i = 0; i < out.values.size(); ++i) out.values[i] += shared.values[i];
  }
  return out;
}

}  // namespace moefuse::reference
