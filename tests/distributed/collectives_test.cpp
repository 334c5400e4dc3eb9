// The general path, with a thread for each rank.
#include <gmock/gmock.h>

#include <barrier>
#include <numeric>
#include <thread>

#include "distributed/plan.h"
#include "distributed/shards.h"
#include "support/backends.h"
#include "support/gpu.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

struct Board {
  struct Offer {
    const void* data;
    std::span<const std::int64_t> bytes;
  };

  explicit Board(int ranks) : offers(ranks), barrier(ranks) {}

  std::vector<Offer> offers;
  std::barrier<> barrier;
};

class ThreadCollectives final : public Collectives {
 public:
  ThreadCollectives(Board& board, Rank rank, Device device)
      : board_(board), rank_(rank), device_(device) {}

  Rank rank() const override { return rank_; }

  std::shared_ptr<void> allocate(std::int64_t bytes) override {
    if (--allocations_left == 0) throw std::bad_alloc();
    const Tensor memory = poisoned(kByte, {bytes}, device_);
    return {memory.owner, memory.data};
  }

  void all_to_all(const void* send, std::span<const std::int64_t> send_bytes, void* receive,
                  std::span<const std::int64_t> receive_bytes) override {
    board_.offers[rank_.index] = {send, send_bytes};
    board_.barrier.arrive_and_wait();
    for (int from = 0; from < rank_.count; ++from) {
      const auto [data, bytes] = board_.offers[from];
      copy(run_of(const_cast<void*>(data), bytes, rank_.index),
           run_of(receive, receive_bytes, from));
    }
    board_.barrier.arrive_and_wait();
    bytes_sent += std::reduce(send_bytes.begin(), send_bytes.end());
  }

  std::int64_t bytes_sent = 0;
  int allocations_left = 0;

 private:
  static constexpr DType kByte = DType::kF8E4M3;

  Tensor run_of(void* data, std::span<const std::int64_t> bytes, int rank) const {
    const std::int64_t first = std::reduce(bytes.begin(), bytes.begin() + rank);
    return Tensor::view(static_cast<char*>(data) + first, kByte, {bytes[rank]}, device_);
  }

  Board& board_;
  Rank rank_;
  Device device_;
};

class CollectivesTest : public BackendTest {
 protected:
  template <typename Body>
  static void on_ranks(int ranks, Body body) {
    Board board(ranks);
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int index = 0; index < ranks; ++index) {
      threads.emplace_back(
          body, std::make_shared<ThreadCollectives>(board, Rank{index, ranks}, backend().device));
    }
  }

  // Rank r has 37 r tokens, so the first has none.
  static void expect_same_bits(const LayerSpec& on_host, int ranks, DType dtype,
                               bool skips = false) {
    const LayerSpec whole = on_host.to(backend().device);
    const Tensor x = random_input(37 * ranks, kSpreadHidden, dtype).to(backend().device);
    Extras extras;
    if (skips) extras.skip = skip_every_third_row(x);
    if (!whole.has_router_weight()) {
      extras.logits = random_input(x.shape[0], whole.routing.num_experts, dtype).to(x.device);
    }
    const Tensor expected = poisoned(dtype, x.shape, x.device);
    Layer{whole}(x, expected, {}, extras);
    on_ranks(ranks, [&](const std::shared_ptr<Collectives>& collectives) {
      const Rank rank = collectives->rank();
      const CollectiveLayer layer(shard_of(whole, rank), collectives);
      const auto own = [&](const Tensor& rows) {
        return rows.slice(0, rank.index, 38 * rank.index);
      };
      const Tensor out = poisoned(dtype, own(x).shape, x.device);
      Extras own_extras;
      if (extras.logits) own_extras.logits = own(*extras.logits);
      if (extras.skip) own_extras.skip = own(*extras.skip);
      layer(own(x), out, {}, own_extras);
      EXPECT_TRUE(same_bits(out, own(expected))) << "rank " << rank.index << " of " << ranks;
    });
  }
};
MOEFUSE_TEST_ON(CollectivesTest, every_device());

TEST_P(CollectivesTest, GiveTheBitsOfOneDevice) {
  for (const int ranks : {2, 3}) expect_same_bits(plain_layer(), ranks, DType::kBF16);
}

TEST_P(CollectivesTest, GiveTheBitsOfOneDeviceWithEveryOption) {
  expect_same_bits(unusual_layer(), 4, DType::kF32);
}

TEST_P(CollectivesTest, GiveTheBitsOfOneDeviceInMxfp4WithFp8Activations) {
  expect_same_bits(mxfp4_layer(), 3, DType::kBF16);
}

TEST_P(CollectivesTest, GiveTheBitsOfOneDeviceWithLogitsAScaleAndSkippedRows) {
  LayerSpec spec = scaled_layer();
  spec.router_weight = {};
  expect_same_bits(spec, 3, DType::kF32, /*skips=*/true);
  spec = unusual_layer();
  expect_same_bits(spec, 2, DType::kF32, /*skips=*/true);
  spec.experts.output_scale = 0.3F;
  expect_same_bits(spec, 2, DType::kF32, /*skips=*/true);
}

TEST(Shards, WhatIsNotImplementedIsRefusedByName) {
  const auto names = [](const char* name) {
    return ThrowsMessage<ArgumentError>(testing::StartsWith(name));
  };
  Board board(1);
  const auto collectives = std::make_shared<ThreadCollectives>(board, Rank{}, Device::cpu());
  LayerSpec spec = plain_layer();
  const Tensor x = random_input(1, kSpreadHidden, DType::kBF16);
  std::array<std::byte, 256> scratch{};
  EXPECT_THAT([&] { CollectiveLayer(spec, collectives)(x, x, {}, {.scratch = scratch}); },
              names("scratch"));
  spec.experts.output_scale = -1;
  EXPECT_THAT([&] { CollectiveLayer(spec, collectives); }, names("output_scale"));
  spec.shared.reset();
  spec.experts.output_scale = 1;
  spec.experts.expert_map = zeros(DType::kI32, {spec.routing.num_experts});
  EXPECT_THAT([&] { CollectiveLayer(spec, collectives); }, names("expert_map"));
  EXPECT_THAT([&] { PeerLayer::buffer_bytes(spec, {}, 8); }, names("expert_map"));
  EXPECT_THAT([&] { PeerExperts::buffer_bytes(spec.experts, spec.routing, {}, 8); },
              names("expert_map"));
  spec.experts.expert_map.reset();
  spec.router_weight = {};
  EXPECT_THAT([&] { PeerLayer::buffer_bytes(spec, {}, 8); }, names("router_weight"));
  EXPECT_THAT([&] { PeerLayer(spec, {.buffers = {nullptr}}); }, names("router_weight"));
}

TEST_P(CollectivesTest, SendATokenOnceToARankInItsNarrowestForm) {
  constexpr std::int64_t kTokens = 100;
  const LayerSpec whole = plain_layer().to(backend().device);
  const Tensor x = random_input(kTokens, kSpreadHidden, DType::kBF16).to(backend().device);
  const Tensor to_last_rank = make_tensor(DType::kI32, {kTokens, 3}, {8, 9, 10}).to(x.device);
  on_ranks(2, [&](const std::shared_ptr<ThreadCollectives>& collectives) {
    const CollectiveLayer layer(shard_of(whole, collectives->rank()), collectives);
    collectives->bytes_sent = 0;
    layer(x, poisoned(x.dtype, x.shape, x.device), {}, {.replay = to_last_rank});
    if (collectives->rank().index != 0) return;
    // Beside the rows: 12 bytes for each slot, and five counts for each rank.
    const bool has_fp8_rows = backend().is_gpu() && cuda::target_of(0).is_hopper();
    const std::int64_t row = has_fp8_rows ? kSpreadHidden + 16 : 2 * kSpreadHidden;
    EXPECT_EQ(collectives->bytes_sent, kTokens * (row + 3 * 12) + 2 * 5 * 4);
  });
}

TEST_P(CollectivesTest, RefuseEveryCallAfterOneThatFailedAnywhere) {
  const LayerSpec whole = plain_layer().to(backend().device);
  const Tensor x = random_input(3, kSpreadHidden, DType::kBF16).to(backend().device);
  const Tensor out = poisoned(x.dtype, x.shape, x.device);
  const auto is_out_of_step = ThrowsMessage<DeviceError>(HasSubstr("out of step"));
  int failures = 0;
  for (bool fits = false; !fits;) {
    Board board(1);
    const auto collectives = std::make_shared<ThreadCollectives>(board, Rank{}, x.device);
    const CollectiveLayer first(whole, collectives);
    const CollectiveLayer second(whole, collectives);
    collectives->allocations_left = failures + 1;
    try {
      first(x, out);
      fits = true;
    } catch (const std::bad_alloc&) {
      ++failures;
      EXPECT_THAT([&] { first(x, out); }, is_out_of_step);
      EXPECT_THAT([&] { second(x, out); }, is_out_of_step);
      EXPECT_THAT([&] { second.check(); }, is_out_of_step);
    }
  }
  EXPECT_GT(failures, 10);
}

TEST(Agreement, EveryRankHearsOfADifference) {
  Board board(3);
  std::vector<std::jthread> threads;
  for (const int index : {0, 1, 2}) {
    threads.emplace_back([&, index] {
      LayerSpec shard = shard_of(plain_layer(), {index, 3});
      if (index == 2) shard.experts.activation.clamp = 7;
      ThreadCollectives collectives(board, {index, 3}, {});
      EXPECT_THAT([&] { require_agreement(shard, "", collectives); },
                  ThrowsMessage<ArgumentError>(
                      HasSubstr("'clamp: none' on rank 0 and 'clamp: 7' on rank 2")));
    });
  }
}

TEST(Shards, TheFirstRanksHaveOneMore) {
  std::vector<int> firsts;
  for (const int index : {0, 1, 2, 3}) firsts.push_back(experts_of({index, 4}, 10).first);
  EXPECT_THAT(firsts, ElementsAre(0, 3, 6, 8));
  EXPECT_EQ(experts_of({3, 4}, 10).count, 2);
  EXPECT_THAT(
      [] {
        experts_of({0, 11}, 10);
      },
      ThrowsMessage<ArgumentError>(HasSubstr("ranks: expected 1 to 10")));
}

TEST(Parcels, SkipWhatNoRankHolds) {
  const std::vector<std::int32_t> ids = {3, 2, -1, 4, 0, 3};
  const auto parcels = distributed::sort_into_parcels(ids, std::vector<float>(6), 2, 4, 2);
  EXPECT_THAT(parcels[0].slots, ElementsAre(4));
  EXPECT_THAT(parcels[1].slots, ElementsAre(0, 1, 5));
  EXPECT_THAT(parcels[1].tokens, ElementsAre(0, 2));
}

}  // namespace
}  // namespace moefuse::test
