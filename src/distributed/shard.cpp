#include "distributed/shard.h"

#include <algorithm>

#include "core/fail.h"
#include "core/validate.h"

namespace moefuse {

ExpertRange experts_of(Rank rank, int num_experts) {
  if (rank.count < 1 || rank.count > num_experts) {
    fail("ranks: expected 1 to {}, so that each has an expert, got {}", num_experts, rank.count);
  }
  if (rank.index < 0 || rank.index >= rank.count) {
    fail("rank: expected 0 to {}, got {}", rank.count - 1, rank.index);
  }
  const int each = num_experts / rank.count;
  const int longer = num_experts % rank.count;
  return {rank.index * each + std::min(rank.index, longer), rank.index < longer ? each + 1 : each};
}

namespace distributed {

ExpertRange own_experts(const LayerSpec& shard, Rank rank) {
  validate(shard.routing);
  validate(shard.experts);
  if (shard.experts.expert_map) {
    fail("expert_map: expected none for a layer on several ranks, whose places experts_of gives");
  }
  const ExpertRange own = experts_of(rank, experts_with_weights(shard));
  if (shard.experts.num_experts() != own.count) {
    fail("gate_up: expected the {} of {} experts that rank {} of {} holds, got {}", own.count,
         experts_with_weights(shard), rank.index, rank.count, shard.experts.num_experts());
  }
  return own;
}

void validate_shard(const LayerSpec& shard, Rank rank) {
  own_experts(shard, rank);
  validate_beside_experts(shard);
}

void require_no_scratch(const Extras& extras) {
  if (!extras.scratch.empty()) fail("scratch: expected none for a layer on several ranks");
}

}  // namespace distributed
}  // namespace moefuse
