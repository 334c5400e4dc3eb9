#include "cpu/router.h"

#include <algorithm>
#include <array>
#include <functional>

#include "cpu/gemm.h"
#include "cpu/parallel.h"
#include "math/scores.h"

namespace moefuse::cpu {
namespace {

void compute_scores(std::span<const float> logits, Score score, float* scores) {
  switch (score) {
    case Score::kSoftmax: {
      const float largest = *std::max_element(logits.begin(), logits.end());
      // Added one by one in FP32, a thousand small terms would vanish beside the largest.
      double sum = 0;
      for (std::size_t e = 0; e < logits.size(); ++e) {
        scores[e] = math::exp(logits[e] - largest);
        sum += scores[e];
      }
      for (std::size_t e = 0; e < logits.size(); ++e) scores[e] /= static_cast<float>(sum);
      return;
    }
    case Score::kSigmoid:
      std::transform(logits.begin(), logits.end(), scores, math::sigmoid);
      return;
    case Score::kSqrtSoftplus:
      std::transform(logits.begin(), logits.end(), scores, math::sqrt_softplus);
      return;
  }
}

// A key above its inverted index: the larger entry is the better, and the lower index wins a tie.
using Entry = std::uint64_t;

Entry make_entry(float key, std::uint32_t index) {
  return Entry{math::rank_key(key)} << 32 | ~index;
}
float key_of(Entry entry) { return math::key_value(static_cast<std::uint32_t>(entry >> 32)); }
std::int32_t index_of(Entry entry) { return static_cast<std::int32_t>(~entry); }

std::span<Entry> move_best_to_front(std::span<Entry> entries, int count) {
  const std::span<Entry> best = entries.first(std::min<std::size_t>(count, entries.size()));
  std::partial_sort(entries.begin(), best.end(), entries.end(), std::greater<>());
  return best;
}

void exclude_worst_groups(std::span<Entry> experts, const Routing& routing) {
  const std::size_t size = experts.size() / routing.num_groups;
  std::array<Entry, kMaxExperts> storage;
  const std::span groups = std::span(storage).first(routing.num_groups);
  for (int group = 0; group < routing.num_groups; ++group) {
    float sum = 0;
    for (const Entry entry :
         move_best_to_front(experts.subspan(group * size, size), routing.group_top)) {
      sum += key_of(entry);
    }
    groups[group] = make_entry(sum, group);
  }
  move_best_to_front(groups, routing.top_groups);
  for (const Entry group : groups.subspan(routing.top_groups)) {
    std::fill_n(&experts[index_of(group) * size], size, Entry{math::kExcludedKey} << 32);
  }
}

void set_weights(const float* scores, const Routing& routing, std::span<Slot> slots) {
  float sum = 0;
  for (Slot& slot : slots) {
    slot.weight = slot.expert == Slot::kSkipped ? 0 : scores[slot.expert];
    sum += slot.weight;
  }
  for (Slot& slot : slots) {
    if (slot.expert == Slot::kSkipped) continue;
    if (routing.normalize) {
      slot.weight = math::normalize(slot.weight, sum, routing.norm_min, routing.norm_eps);
    }
    slot.weight *= routing.scale;
  }
}

}  // namespace

void compute_logits(const Tensor& matrix, const std::optional<Tensor>& logit_bias, const Rows& x,
                    const Rows& logits) {
  const Weights weights{matrix.data, matrix.dtype, matrix.shape[1], matrix.strides[0]};
  const std::int64_t panels = ceil_div(logits.width, kPanelRows);
  parallel_for(ceil_div(x.count, kMaxInputs) * panels, 1, [&](std::int64_t task) {
    const std::int64_t first_token = task / panels * kMaxInputs;
    const std::int64_t tokens = std::min<std::int64_t>(kMaxInputs, x.count - first_token);
    const std::int64_t first = task % panels * kPanelRows;
    const std::int64_t size = std::min<std::int64_t>(kPanelRows, logits.width - first);
    std::array<const float*, kMaxInputs> inputs;
    for (std::int64_t t = 0; t < tokens; ++t) inputs[t] = x[first_token + t].data();
    const Rows out = logits.slice(first_token, tokens);
    multiply({weights, first, size, std::span(inputs).first(tokens), out.data + first, out.stride});
    if (!logit_bias) return;
    std::array<float, kPanelRows> bias;
    load_row(*logit_bias, 0, first, std::span(bias).first(size));
    for (std::int64_t t = 0; t < tokens; ++t) {
      for (std::int64_t e = 0; e < size; ++e) out[t][first + e] += bias[e];
    }
  });
}

void choose(std::span<const float> logits, const Routing& routing, const float* selection_bias,
            std::span<Slot> slots) {
  std::array<float, kMaxExperts> scores;
  compute_scores(logits, routing.score, scores.data());

  std::array<Entry, kMaxExperts> storage;
  const std::span entries = std::span(storage).first(logits.size());
  const bool has_groups = routing.num_groups > 1;
  for (std::uint32_t e = 0; e < entries.size(); ++e) {
    const float unbiased = has_groups ? scores[e] : logits[e];
    entries[e] =
        make_entry(selection_bias != nullptr ? scores[e] + selection_bias[e] : unbiased, e);
  }
  if (has_groups) exclude_worst_groups(entries, routing);
  move_best_to_front(entries, routing.top_k);
  for (std::size_t i = 0; i < slots.size(); ++i) slots[i].expert = index_of(entries[i]);
  set_weights(scores.data(), routing, slots);
}

void weigh(std::span<const float> logits, const Routing& routing, std::span<Slot> slots) {
  std::array<float, kMaxExperts> scores;
  compute_scores(logits, routing.score, scores.data());
  set_weights(scores.data(), routing, slots);
}

}  // namespace moefuse::cpu
