#pragma once

#include <cstdint>
#include <string_view>

#include "moefuse/distributed.h"

namespace moefuse::distributed {

inline constexpr int kLayerNumberBits = 24;

// `require_agreement`. It returns a number that is the same on all ranks, and tells this layer from
// the others of the group.
std::int32_t agree(const LayerSpec& shard, std::string_view settings, Collectives& collectives,
                   Stream stream);

}  // namespace moefuse::distributed
