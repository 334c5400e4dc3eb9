#pragma once

#include "moefuse/distributed.h"

namespace moefuse::distributed {

// Those that have weights, on any rank.
inline int experts_with_weights(const LayerSpec& shard) {
  return shard.routing.num_experts - shard.experts.identity_experts;
}

// Throws unless the shard has as many experts as `experts_of` gives the rank.
ExpertRange own_experts(const LayerSpec& shard, Rank rank);

// A layer that routes as the whole one does, and is checked as it would be. The other ranks'
// experts stand in it as identity experts, so it must not be run.
LayerSpec as_router(LayerSpec shard, Rank rank);

void require_no_scratch(const Extras& extras);

}  // namespace moefuse::distributed
