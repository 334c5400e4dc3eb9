// One SIMD group routes one token. Entry i of a lane's array is expert, or group, 32 i + lane.
//
// Fast-math may drop any test for NaN or infinity on a float, so logits and scores are held as
// their integer keys, and every decision is made on those.
constant constexpr int kLanes = 32;
constant constexpr int kLaneExperts = (kExperts + kLanes - 1) / kLanes;
constant constexpr int kLaneGroups = (kGroups + kLanes - 1) / kLanes;
constant constexpr int kGroupSize = kExperts / kGroups;
constant constexpr uint32_t kInfinityKey = 0x80000000U + 0x7F800000U;
constant constexpr uint32_t kMinusInfinityKey = 0x80000000U - 0x7F800000U;
static_assert(kTopK <= kLanes, "each slot has a lane");
static_assert(kExperts <= 1024, "the sums of softmax must fit 32 bits");

// The terms are added in fixed point, as two words of 20 bits. That sum is the same in any order,
// and a thousand small terms do not vanish beside the largest.
inline void softmax(thread const uint32_t* logits, thread uint32_t* scores) {
  const float word = 1048576.0F;
  uint32_t largest = math::kExcludedKey;
  uint32_t nans = 0;
  for (int i = 0; i < kLaneExperts; ++i) {
    largest = logits[i] > largest ? logits[i] : largest;
    nans += logits[i] == math::kNanKey ? 1U : 0U;
  }
  largest = metal::simd_max(largest);
  nans = metal::simd_sum(nans);
  if (nans > 0 || largest == kInfinityKey || largest == kMinusInfinityKey) {
    for (int i = 0; i < kLaneExperts; ++i) scores[i] = math::kNanKey;
    return;
  }

  float terms[kLaneExperts];
  uint32_t high = 0;
  uint32_t low = 0;
  for (int i = 0; i < kLaneExperts; ++i) {
    terms[i] = logits[i] <= kMinusInfinityKey
                   ? 0.0F
                   : math::exp(math::key_value(logits[i]) - math::key_value(largest));
    const uint32_t whole = uint32_t(terms[i] * word);
    high += whole;
    low += uint32_t((terms[i] * word - float(whole)) * word);
  }
  high = metal::simd_sum(high);
  low = metal::simd_sum(low);
  const float sum = (float(high) + float(low) / word) / word;
  for (int i = 0; i < kLaneExperts; ++i) scores[i] = math::rank_key(terms[i] / sum);
}

inline uint32_t lone_score(uint32_t logit) {
  if (logit <= math::kNanKey) return math::kNanKey;
  if (logit == kMinusInfinityKey) return math::rank_key(0.0F);
  if (logit == kInfinityKey) return kIsSigmoid ? math::rank_key(1.0F) : logit;
  const float x = math::key_value(logit);
  return math::rank_key(kIsSigmoid ? math::sigmoid(x) : math::sqrt_softplus(x));
}

// Gives every lane the index of the best key, the lowest among equals, and excludes that key.
inline int take_best(thread uint32_t* keys, int count, int lane) {
  uint32_t own_key = math::kExcludedKey;
  int own_index = 0;
  for (int i = 0; i < count; ++i) {
    if (keys[i] <= own_key) continue;
    own_key = keys[i];
    own_index = i * kLanes + lane;
  }
  const uint32_t best = metal::simd_max(own_key);
  const int index = metal::simd_min(own_key == best ? own_index : int(kExperts));
  for (int i = 0; i < count; ++i) {
    if (i * kLanes + lane == index) keys[i] = math::kExcludedKey;
  }
  return index;
}

// The key of the sum of a group's best members. Each pass adds the next in rank after the last.
inline uint32_t group_key(threadgroup const uint32_t* members) {
  float sum = 0.0F;
  uint32_t last_key = 0xFFFFFFFFU;
  int last_index = 0;
  for (int pass = 0; pass < kGroupTop && pass < kGroupSize; ++pass) {
    uint32_t key = math::kExcludedKey;
    int index = 0;
    for (int i = 0; i < kGroupSize; ++i) {
      const bool is_left = members[i] < last_key || (members[i] == last_key && i > last_index);
      if (!is_left || members[i] <= key) continue;
      key = members[i];
      index = i;
    }
    if (key == math::kNanKey) return key;
    sum += math::key_value(key);
    last_key = key;
    last_index = index;
  }
  return math::rank_key(sum);
}

inline void exclude_worst_groups(thread uint32_t* keys, threadgroup uint32_t* row, int lane) {
  for (int e = lane; e < kExperts; e += kLanes) row[e] = keys[e / kLanes];
  // Every lane's keys are written before a group's lane reads them.
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);

  uint32_t groups[kLaneGroups] = {};
  for (int g = lane; g < kGroups; g += kLanes) groups[g / kLanes] = group_key(row + g * kGroupSize);
  for (int kept = 0; kept < kTopGroups; ++kept) take_best(groups, kLaneGroups, lane);
  for (int g = lane; g < kGroups; g += kLanes) {
    if (groups[g / kLanes] == math::kExcludedKey) continue;
    for (int i = 0; i < kGroupSize; ++i) row[g * kGroupSize + i] = math::kExcludedKey;
  }
  // The groups that were not taken are erased before the keys are read back.
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  for (int e = lane; e < kExperts; e += kLanes) keys[e / kLanes] = row[e];
}

// The grid is (32, T), in threadgroups of (32, 1).
kernel void moefuse_route(device const Logit* logits [[buffer(0)]],
                          device int32_t* ids [[buffer(1)]], device float* weights [[buffer(2)]],
                          constant int64_t& logits_stride [[buffer(3)]],
                          constant int64_t& ids_stride [[buffer(4)]],
                          constant int64_t& weights_stride [[buffer(5)]],
                          device const float* selection_bias [[buffer(6)]],
                          uint2 position [[thread_position_in_grid]]) {
  threadgroup uint32_t row_keys[kExperts];
  threadgroup uint32_t row_scores[kExperts];
  const int lane = int(position.x);
  const int64_t token = position.y;

  // Entries past the last expert stay 0, which is the excluded key.
  uint32_t keys[kLaneExperts] = {};
  for (int e = lane; e < kExperts; e += kLanes) {
    keys[e / kLanes] = math::rank_key(load(logits + token * logits_stride + e));
  }
  uint32_t scores[kLaneExperts];
  if (kIsSoftmax) softmax(keys, scores);
  for (int e = lane; e < kExperts; e += kLanes) {
    const uint32_t score = kIsSoftmax ? scores[e / kLanes] : lone_score(keys[e / kLanes]);
    row_scores[e] = score;
    if (kHasBias && score != math::kNanKey) {
      keys[e / kLanes] = math::rank_key(math::key_value(score) + selection_bias[e]);
    } else if (kHasBias || kGroups > 1) {
      keys[e / kLanes] = score;
    }
  }
  if (kGroups > 1) exclude_worst_groups(keys, row_keys, lane);

  int id = 0;
  for (int slot = 0; slot < kTopK; ++slot) {
    const int best = take_best(keys, kLaneExperts, lane);
    if (slot == lane) id = best;
  }
  // Every score is written before a slot's lane reads its own.
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
  float weight = lane < kTopK ? math::key_value(row_scores[id]) : 0.0F;
  if (kNormalize) weight = math::normalize(weight, metal::simd_sum(weight), kNormMin, kNormEps);
  if (lane >= kTopK) return;
  ids[token * ids_stride + lane] = id;
  weights[token * weights_stride + lane] = weight * kScale;
}
