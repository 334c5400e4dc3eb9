#include "cuda/kernels/queue/schedule.h"

#include <gtest/gtest.h>

#include <array>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <vector>

namespace moefuse::cuda {
namespace {

// Token tiles in each expert of each bank.
using Banks = std::array<std::vector<int>, kBanks>;

// Numbered through the bank.
TilePlace place_in_bank(const std::vector<int>& experts, int index, int panels) {
  int first_tile = 0;
  for (const int tiles : experts) {
    if (index < (first_tile + tiles) * panels) {
      const TilePlace place = place_in_expert(index - first_tile * panels, tiles, panels);
      EXPECT_LT(place.token_tile, tiles);
      EXPECT_LT(place.panel, panels);
      return {first_tile + place.token_tile, place.panel};
    }
    first_tile += tiles;
  }
  ADD_FAILURE() << "item " << index << " is past the last expert";
  return {};
}

void expect_complete_and_ordered(const Banks& banks, const QueueShape& shape) {
  std::map<std::array<int, 2>, int> gate_up_done;
  std::set<std::array<int, 4>> seen;
  int position = 0;
  for (; item_at(shape, position).phase != Phase::kEnd; ++position) {
    const QueueItem item = item_at(shape, position);
    const int gate_up_panels =
        item.bank == kSharedBank ? shape.shared_gate_up_panels : shape.routed_gate_up_panels;
    const bool is_down = item.phase == Phase::kDown;
    const TilePlace place =
        place_in_bank(banks[item.bank], item.index, is_down ? shape.down_panels : gate_up_panels);
    ASSERT_TRUE(seen.insert({item.bank, is_down, place.token_tile, place.panel}).second);

    int& done = gate_up_done[{item.bank, place.token_tile}];
    if (is_down) {
      ASSERT_EQ(done, gate_up_panels) << "at position " << position;
    } else {
      ++done;
    }
  }
  EXPECT_EQ(position, (shape.routed_tiles + shape.shared_tiles) * shape.down_panels +
                          shape.routed_tiles * shape.routed_gate_up_panels +
                          shape.shared_tiles * shape.shared_gate_up_panels);
  // Every block claims one position past the end.
  for (int i = 0; i <= shape.workers; ++i) {
    ASSERT_EQ(item_at(shape, position + i).phase, Phase::kEnd);
  }
}

TEST(Schedule, HandsOutEveryTileOnceAndAfterAllThatItReads) {
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return std::uniform_int_distribution(0, most)(random); };
  for (int trial = 0; trial < 300; ++trial) {
    SCOPED_TRACE(trial);
    Banks banks = {std::vector<int>(1 + up_to(20)), {up_to(1) * up_to(20)}};
    const int most_tiles = up_to(3) * up_to(10);
    for (int& tiles : banks[kRoutedBank]) tiles = up_to(most_tiles);
    expect_complete_and_ordered(
        banks, {.routed_tiles = std::reduce(banks[kRoutedBank].begin(), banks[kRoutedBank].end()),
                .shared_tiles = banks[kSharedBank][0],
                .routed_gate_up_panels = 1 + up_to(12),
                .shared_gate_up_panels = 1 + up_to(12),
                .down_panels = 1 + up_to(12),
                .workers = 1 + up_to(1) * up_to(140)});
  }
}

TEST(Schedule, KeepsTilesThatShareWeightsAdjacent) {
  std::vector<std::array<int, 2>> order;
  for (int index = 0; index < 6; ++index) {
    const TilePlace place = place_in_expert(index, 3, 2);
    order.push_back({place.panel, place.token_tile});
  }
  EXPECT_EQ(order, (decltype(order){{0, 0}, {0, 1}, {0, 2}, {1, 0}, {1, 1}, {1, 2}}));
}

TEST(Schedule, PairsCoverEveryTileOnceAndShareOnlyTheSameWeights) {
  for (int tiles = 1; tiles <= 2 * kBandTiles + 3; ++tiles) {
    constexpr int kItemsPerTile = 3;
    std::set<std::array<int, 2>> seen;
    for (int index = 0; index < tiles * kItemsPerTile; ++index) {
      const TilePlace item = place_in_expert(index, tiles, kItemsPerTile);
      const std::array shares = {share_of_pair(item, tiles, 0), share_of_pair(item, tiles, 1)};
      for (const auto& [place, shares_weights] : shares) {
        EXPECT_EQ(shares_weights, shares[0].place.panel == shares[1].place.panel);
        // The queue orders gate/up before down band by band.
        EXPECT_EQ(place.token_tile / kBandTiles, item.token_tile / kBandTiles);
        EXPECT_LT(place.token_tile, tiles);
        EXPECT_LT(place.panel, 2 * kItemsPerTile);
        EXPECT_TRUE(seen.insert({place.token_tile, place.panel}).second);
      }
    }
  }
}

}  // namespace
}  // namespace moefuse::cuda
