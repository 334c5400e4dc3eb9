#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/compare.h"
#include "reference/reference.h"

namespace moefuse::reference {
namespace {

std::vector<double> scores_of(std::span<const double> logits, Score score) {
  std::vector<double> scores(logits.begin(), logits.end());
  switch (score) {
    case Score::kSoftmax: {
      const double largest = *std::max_element(logits.begin(), logits.end());
      for (double& x : scores) x = std::exp(x - largest);
      const double sum = std::accumulate(scores.begin(), scores.end(), 0.0);
      for (double& x : scores) x /= sum;
      break;
    }
    case Score::kSigmoid:
      for (double& x : scores) x = 1 / (1 + std::exp(-x));
      break;
    case Score::kSqrtSoftplus:
      for (double& x : scores) x = std::sqrt(std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))));
      break;
  }
  return scores;
}

double sum_of_best(std::span<const double> keys, int count) {
  const std::vector<std::int64_t> order = best_first(keys);
  double sum = 0;
  for (int i = 0; i < count && i < std::ssize(order); ++i) sum += keys[order[i]];
  return sum;
}

}  // namespace

bool is_ahead(double a, double b, double margin) {
  return std::isnan(b) ? !std::isnan(a) : a > b + margin;
}

std::vector<std::int64_t> best_first(std::span<const double> keys) {
  std::vector<std::int64_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](std::int64_t a, std::int64_t b) { return is_ahead(keys[a], keys[b]); });
  return order;
}

Keys keys_of(std::span<const double> logits, const Routing& routing,
             const std::optional<Tensor>& selection_bias) {
  if (!selection_bias && routing.num_groups == 1) return {{logits.begin(), logits.end()}, {0.0}};

  Keys keys{scores_of(logits, routing.score), {}};
  if (selection_bias) {
    const Values bias = read_values(*selection_bias);
    for (int e = 0; e < routing.num_experts; ++e) keys.experts[e] += bias(0, e);
  }
  const std::size_t size = routing.num_experts / routing.num_groups;
  for (int group = 0; group < routing.num_groups; ++group) {
    keys.groups.push_back(
        sum_of_best(std::span(keys.experts).subspan(group * size, size), routing.group_top));
  }
  return keys;
}

Ids choose(const Values& logits, const Routing& routing,
           const std::optional<Tensor>& selection_bias) {
  Ids ids(logits.rows, routing.top_k);
  for (std::int64_t token = 0; token < logits.rows; ++token) {
    const Keys keys = keys_of(logits.row(token), routing, selection_bias);
    std::vector<std::int64_t> kept = best_first(keys.groups);
    kept.resize(routing.top_groups);
    std::vector<std::int64_t> order = best_first(keys.experts);
    std::erase_if(order, [&](std::int64_t expert) {
      return std::find(kept.begin(), kept.end(), keys.group_of(expert)) == kept.end();
    });
    std::copy_n(order.begin(), routing.top_k, ids.row(token).begin());
  }
  return ids;
}

Values weigh(const Values& logits, const Routing& routing, const Ids& ids) {
  Values weights(ids.rows, ids.columns);
  for (std::int64_t token = 0; token < ids.rows; ++token) {
    const std::vector<double> scores = scores_of(logits.row(token), routing.score);
    double sum = 0;
    for (std::int64_t slot = 0; slot < ids.columns; ++slot) {
      const std::int64_t id = ids(token, slot);
      weights(token, slot) = id >= 0 && id < routing.num_experts ? scores[id] : 0;
      sum += weights(token, slot);
    }
    const double denominator =
        routing.normalize ? std::max<double>(sum, routing.norm_min) + routing.norm_eps : 1;
    for (double& weight : weights.row(token)) {
      weight = denominator == 0 ? 0 : weight / denominator * routing.scale;
    }
  }
  return weights;
}

Values weigh(const Values& logits, const LayerSpec& spec, const Ids& ids) {
  Values weights = weigh(logits, spec.routing, ids);
  if (!spec.expert_scale) return weights;
  const Values scales = read_values(*spec.expert_scale);
  for (std::size_t i = 0; i < ids.values.size(); ++i) {
    const std::int64_t id = ids.values[i];
    if (id >= 0 && id < scales.columns) weights.values[i] *= scales(0, id);
  }
  return weights;
}

Ids look_up_experts(const Tensor& table, std::span<const std::int64_t> token_ids) {
  const Ids rows = read_ids(table);
  Ids ids(std::ssize(token_ids), rows.columns);
  for (std::int64_t token = 0; token < ids.rows; ++token) {
    const std::int64_t row = token_ids[token];
    for (std::int64_t slot = 0; slot < ids.columns; ++slot) {
      ids(token, slot) = row >= 0 && row < rows.rows ? rows(row, slot) : -1;
    }
  }
  return ids;
}

}  // namespace moefuse::reference
