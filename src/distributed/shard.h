#pragma once

#include "moefuse/distributed.h"

namespace moefuse::distributed {

// Those that have weights, on any rank.
inline int experts_with_weights(const LayerSpec& shard) {
  return shard.routing.num_experts - shard.experts.identity_experts;
}

// Throws unless the shard has as many experts as `experts_of` gives the rank.
ExpertRange own_experts(const LayerSpec& shard, Rank rank);

// Checks it as the whole layer would be checked.
void validate_shard(const LayerSpec& shard, Rank rank);

void require_no_scratch(const Extras& extras);

}  // namespace moefuse::distributed
