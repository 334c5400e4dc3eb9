// One warp chooses one token's experts. Needs `kRouting`.
#pragma once

#include "cuda/kernels/formats/numbers.cuh"
#include "cuda/kernels/params/arguments.h"
#include "cuda/kernels/ptx/warp.cuh"
#include "math/scores.h"

namespace moefuse::cuda {

constexpr int kTopK = kRouting.top_k;
constexpr int kNumExperts = kRouting.num_experts;
constexpr int kExpertsPerLane = ceil_div(kNumExperts, kWarpSize);
constexpr int kSkipped = -1;
static_assert(kTopK <= kWarpSize, "lane j holds choice j");

// Keys spread over a warp: entry i of a lane is item `32 * i + lane`.
template <int kItems>
struct RankKeys {
  static constexpr int kPerLane = ceil_div(kItems, kWarpSize);

  static MOEFUSE_INLINE int item(int entry) { return entry * kWarpSize + lane_index(); }

  struct Best {
    uint32_t key;
    int item;
  };

  // Removes the largest key. The lower item wins a tie.
  MOEFUSE_INLINE Best take_best() {
    uint32_t largest = math::kExcludedKey;
#pragma unroll
    for (const uint32_t key : keys) largest = max(largest, key);
    largest = __reduce_max_sync(kAllLanes, largest);

    int first = kItems;
#pragma unroll
    for (int i = kPerLane - 1; i >= 0; --i) first = keys[i] == largest ? item(i) : first;
    first = __reduce_min_sync(kAllLanes, first);

#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = item(i) == first ? math::kExcludedKey : keys[i];
    return {largest, first};
  }

  uint32_t keys[kPerLane];
};

using ExpertKeys = RankKeys<kNumExperts>;
// One for each expert, spread over the warp as the keys are.
using LaneValues = float[kExpertsPerLane];

// Turns a token's logits into scores. Softmax has to see the whole row first.
class Scorer {
 public:
  // Entries past the last expert are -infinity.
  MOEFUSE_INLINE explicit Scorer(const LaneValues& logits) {
    if constexpr (kRouting.score == Score::kSoftmax) {
      float largest = logits[0];
#pragma unroll
      for (const float logit : logits) largest = fmaxf(largest, logit);
      largest_ = math::key_value(__reduce_max_sync(kAllLanes, math::rank_key(largest)));
      float sum = 0.0F;
#pragma unroll
      for (const float logit : logits) sum += math::exp(logit - largest_);
      sum_ = warp_sum(sum);
    }
  }

  MOEFUSE_INLINE float operator()(float logit) const {
    if constexpr (kRouting.score == Score::kSigmoid) return math::sigmoid(logit);
    if constexpr (kRouting.score == Score::kSqrtSoftplus) return math::sqrt_softplus(logit);
    return math::divide(math::exp(logit - largest_), sum_);
  }

 private:
  float largest_ = 0.0F;
  float sum_ = 1.0F;
};

MOEFUSE_INLINE void keep_best_groups(ExpertKeys& experts) {
  constexpr int kGroups = kRouting.num_groups;
  constexpr int kGroupSize = kNumExperts / kGroups;
  // Unrolled, a group only looks at the registers that can hold its members.
  constexpr int kUnroll = kGroups * kRouting.group_top <= 32 ? 32 : 1;
  const auto group_of = [](int entry) { return ExpertKeys::item(entry) / kGroupSize; };

  RankKeys<kGroups> groups = {};
#pragma unroll kUnroll
  for (int group = 0; group < kGroups; ++group) {
    ExpertKeys members;
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) {
      members.keys[i] = group_of(i) == group ? experts.keys[i] : math::kExcludedKey;
    }
    float sum = 0.0F;
#pragma unroll kUnroll
    for (int n = 0; n < kRouting.group_top; ++n) sum += math::key_value(members.take_best().key);
#pragma unroll
    for (int i = 0; i < groups.kPerLane; ++i) {
      if (groups.item(i) == group) groups.keys[i] = math::rank_key(sum);
    }
  }

  ExpertKeys kept = {};
#pragma unroll 1
  for (int n = 0; n < kRouting.top_groups; ++n) {
    const int group = groups.take_best().item;
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) {
      if (group_of(i) == group) kept.keys[i] = experts.keys[i];
    }
  }
  experts = kept;
}

// Lane j < k holds the token's choice j, and the other lanes a skipped slot.
struct LaneChoice {
  int id;
  float weight;
};

// The token's row of a table, or `otherwise` if the caller names none. Negative if it is outside.
MOEFUSE_INLINE int64_t row_for(const RowChoice& choice, int token, int otherwise) {
  if (choice.rows.data == nullptr) return otherwise;
  const int64_t row = load_integer(choice.rows, 0, token);
  return row < choice.table_rows ? row : -1;
}

MOEFUSE_INLINE int given_id(const ChoiceSource& source, int token) {
  const int64_t row = row_for(source.id_rows, token, token);
  if (row < 0 || lane_index() >= kTopK) return kSkipped;
  const int64_t id = load_integer(source.ids, row, lane_index());
  return id >= 0 && id < kNumExperts ? static_cast<int>(id) : kSkipped;
}

MOEFUSE_INLINE int best_id(const LaneValues& logits, const LaneValues& biases, Scorer score) {
  // Scores saturate and logits do not, so logits rank wherever they give the same order.
  constexpr bool kRankByLogit = !kRouting.has_selection_bias && kRouting.num_groups == 1;
  ExpertKeys experts;
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) {
    const uint32_t key = math::rank_key(kRankByLogit ? logits[i] : score(logits[i]) + biases[i]);
    experts.keys[i] = ExpertKeys::item(i) < kNumExperts ? key : math::kExcludedKey;
  }
  if constexpr (kRouting.top_groups < kRouting.num_groups) keep_best_groups(experts);

  int id = kSkipped;
#pragma unroll 1
  for (int choice = 0; choice < kTopK; ++choice) {
    const int best = experts.take_best().item;
    if (lane_index() == choice) id = best;
  }
  return id;
}

template <DType kType>
MOEFUSE_INLINE void load_logits_as(const Matrix& matrix, int token, LaneValues& logits) {
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) {
    const int id = ExpertKeys::item(i);
    logits[i] =
        id < kNumExperts ? load_float(matrix, kType, token, id) : math::from_bits(0xFF800000U);
  }
}

// One branch for the whole row, so that its loads are in flight together.
MOEFUSE_INLINE void load_logits(const Matrix& matrix, DType dtype, int token, LaneValues& logits) {
  if (dtype == DType::kBF16) return load_logits_as<DType::kBF16>(matrix, token, logits);
  if (dtype == DType::kF16) return load_logits_as<DType::kF16>(matrix, token, logits);
  load_logits_as<DType::kF32>(matrix, token, logits);
}

MOEFUSE_INLINE LaneChoice choose_from_logits(const ChoiceSource& source, int token) {
  const DType dtype = kRouting.logits == Logits::kOwn ? DType::kF32 : source.logits.dtype;
  const int64_t bias_row = kRouting.has_selection_bias ? row_for(source.bias_rows, token, 0) : 0;
  const float* bias = static_cast<const float*>(source.selection_bias.data) +
                      (bias_row < 0 ? 0 : bias_row) * source.selection_bias.row_stride;
  LaneValues biases;
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) {
    const int id = ExpertKeys::item(i);
    biases[i] = kRouting.has_selection_bias && id < kNumExperts ? bias[id] : 0.0F;
  }
  LaneValues logits;
  load_logits(source.logits, dtype, token, logits);
  const Scorer score(logits);
  int id = best_id(logits, biases, score);
  if (bias_row < 0) id = kSkipped;
  if (source.ids.data != nullptr) id = given_id(source, token);

  float weight = id == kSkipped ? 0.0F : score(load_float(source.logits, dtype, token, id));
  if constexpr (kRouting.normalize) {
    weight = math::normalize(weight, warp_sum(weight), kRouting.norm_min, kRouting.norm_eps);
  }
  if (id == kSkipped) return {id, 0.0F};
  weight *= kRouting.scale;
  if (source.expert_scale.data != nullptr) weight *= load_float(source.expert_scale, 0, id);
  return {id, weight};
}

MOEFUSE_INLINE LaneChoice given_choice(const ChoiceSource& source, int token) {
  return {given_id(source, token),
          lane_index() < kTopK ? load_float(source.weights, token, lane_index()) : 0.0F};
}

MOEFUSE_INLINE bool is_skipped(const ChoiceSource& source, int token) {
  return source.skip != nullptr && source.skip[token] != 0;
}

// A skipped token is routed like any other, so that no load waits for the mask.
MOEFUSE_INLINE LaneChoice choose(const ChoiceSource& source, int token) {
  const bool skips = is_skipped(source, token);
  const LaneChoice choice = kRouting.logits == Logits::kNone ? given_choice(source, token)
                                                             : choose_from_logits(source, token);
  return skips ? LaneChoice{kSkipped, 0.0F} : choice;
}

// Tells the caller, once for each token.
MOEFUSE_INLINE void report(const ChoiceSource& source, int token, LaneChoice choice) {
  if (source.recorded_ids.data != nullptr && lane_index() < kTopK) {
    store_integer(source.recorded_ids, token, lane_index(), choice.id);
    *reinterpret_cast<float*>(
        address_of(source.recorded_weights, DType::kF32, token, lane_index())) = choice.weight;
  }
  if (source.counts != nullptr && choice.id != kSkipped) {
    atomicAdd(source.counts + choice.id, uint64_t{1});
  }
}

}  // namespace moefuse::cuda
