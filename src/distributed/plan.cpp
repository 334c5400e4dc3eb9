#include "distributed/plan.h"

#include "moefuse/distributed.h"

namespace moefuse::distributed {

std::vector<Parcel> sort_into_parcels(std::span<const std::int32_t> ids,
                                      std::span<const float> weights, int top_k, int num_experts,
                                      int ranks) {
  struct Home {
    int rank;
    int expert;
  };
  std::vector<Home> homes;
  for (int rank = 0; rank < ranks; ++rank) {
    for (int expert = 0; expert < experts_of({rank, ranks}, num_experts).count; ++expert) {
      homes.push_back({rank, expert});
    }
  }

  std::vector<Parcel> parcels(ranks);
  for (std::int32_t slot = 0; slot < std::ssize(ids); ++slot) {
    if (ids[slot] < 0 || ids[slot] >= num_experts) continue;
    const auto [rank, expert] = homes[ids[slot]];
    Parcel& parcel = parcels[rank];
    const std::int32_t token = slot / top_k;
    if (parcel.tokens.empty() || parcel.tokens.back() != token) parcel.tokens.push_back(token);
    parcel.tickets.push_back(
        {static_cast<std::int32_t>(parcel.tokens.size() - 1), expert, weights[slot]});
    parcel.slots.push_back(slot);
  }
  return parcels;
}

}  // namespace moefuse::distributed
