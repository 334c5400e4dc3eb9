#pragma once

#include <cstdint>
#include <string_view>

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

inline constexpr int kLayerNumberBits = 24;

// `require_agreement`. It returns a number that is the same on all ranks, and tells this layer from
// the others of the group.
std::int32_t agree(const LayerSpec& shard, std::string_view settings, Collectives& collectives,
                   Stream stream);

}  // namespace moefuse::distributed
