// Who sends what to whom on the general path. Plain bookkeeping on the host.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace moefuse::distributed {

// One slot, as the rank with its expert gets it.
struct Ticket {
  // Among the rows that the receiver gets.
  std::int32_t row;
  // Among the receiver's.
  std::int32_t expert;
  float weight;
};

// For one receiver.
struct Parcel {
  // Each once, however many of its experts are there.
  std::vector<std::int32_t> tokens;
  // Their rows count within this parcel. The results come back in this order.
  std::vector<Ticket> tickets;
  // Each ticket's, as `token * k + choice`.
  std::vector<std::int32_t> slots;
};

// Slots whose ids are outside `[0, num_experts)` go nowhere.
std::vector<Parcel> sort_into_parcels(std::span<const std::int32_t> ids,
                                      std::span<const float> weights, int top_k, int num_experts,
                                      int ranks);

}  // namespace moefuse::distributed
