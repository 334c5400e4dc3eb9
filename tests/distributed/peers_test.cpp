// The fast path's real protocol on one GPU. Each rank has its own buffer, stream and share of the
// multiprocessors.
#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "cuda/runtime/device.h"
#include "distributed/shards.h"
#include "support/backends.h"
#include "support/gpu.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int kMaxTokens = 300;

class VirtualRanks {
 public:
  VirtualRanks(int count, std::int64_t buffer_bytes) : count_(count) {
    for (int rank = 0; rank < count; ++rank) {
      memory_.push_back(zeros(DType::kI32, {buffer_bytes / 4}).to(kGpu));
      streams_.push_back(cuda::create_stream(0));
    }
  }

  Peers peers(int rank, double timeout_seconds = 60) const {
    Peers peers = {.rank = rank,
                   .buffer_bytes = memory_[rank].num_bytes(),
                   .max_tokens = kMaxTokens,
                   .timeout_seconds = timeout_seconds,
                   .blocks = std::max(cuda::device_info(0).multiprocessors / count_, 1)};
    for (const Tensor& buffer : memory_) peers.buffers.push_back(buffer.data);
    return peers;
  }

  std::vector<PeerLayer> layers(const LayerSpec& whole, double timeout_seconds = 60) const {
    std::vector<PeerLayer> all;
    all.reserve(count_);
    for (int rank = 0; rank < count_; ++rank) {
      all.emplace_back(shard_of(whole, {rank, count_}), peers(rank, timeout_seconds));
    }
    return all;
  }

  Stream stream(int rank) const { return {streams_[rank].get()}; }
  void wait() const {
    for (int rank = 0; rank < count_; ++rank) synchronize(kGpu, stream(rank));
  }

 private:
  int count_;
  std::vector<Tensor> memory_;
  std::vector<std::shared_ptr<void>> streams_;
};

VirtualRanks ranks_for(const LayerSpec& whole, int count) {
  return {count, PeerLayer::buffer_bytes(shard_of(whole, {0, count}), {0, count}, kMaxTokens)};
}

Tensor input(std::int64_t tokens) {
  return random_input(tokens, kSpreadHidden, DType::kBF16).to(kGpu);
}
Tensor output(std::int64_t tokens) { return poisoned(DType::kBF16, {tokens, kSpreadHidden}, kGpu); }

// In each call, every rank brings other tokens, and another number of them. The layers take turns.
void expect_same_bits(const std::vector<LayerSpec>& on_host, int count, int calls) {
  constexpr int kPool = 2 * kMaxTokens;
  const Tensor x = input(kPool);
  const VirtualRanks ranks = ranks_for(on_host.back(), count);
  std::vector<Tensor> expected;
  std::vector<std::vector<PeerLayer>> layers;
  for (const LayerSpec& spec : on_host) {
    const LayerSpec whole = spec.to(kGpu);
    expected.push_back(run(Layer(whole), x));
    layers.push_back(ranks.layers(whole));
  }

  struct Turn {
    std::int64_t first;
    std::int64_t tokens;
    std::int64_t first_output;
  };
  std::mt19937 random(count);
  std::vector<Turn> turns;
  std::int64_t rows = 0;
  for (int i = 0; i < calls * count; ++i) {
    constexpr std::array kMost = {0, 1, 8, 8, 40, kMaxTokens};
    const int most = kMost[random() % kMost.size()];
    const int tokens = most - static_cast<int>(random() % (most / 2 + 1));
    turns.push_back({static_cast<std::int64_t>(random() % kMaxTokens), tokens, rows});
    rows += tokens;
  }
  const auto rows_of = [](const Tensor& all, std::int64_t first, const Turn& turn) {
    return all.slice(0, first, first + turn.tokens);
  };

  const Tensor out = output(rows);
  for (int i = 0; i < calls * count; ++i) {
    const Turn& turn = turns[i];
    layers[i / count % layers.size()][i % count](rows_of(x, turn.first, turn),
                                                 rows_of(out, turn.first_output, turn),
                                                 ranks.stream(i % count));
  }
  ranks.wait();
  const Tensor results = out.to(Device::cpu());
  for (int i = 0; i < calls * count; ++i) {
    const Turn& turn = turns[i];
    ASSERT_TRUE(same_bits(rows_of(results, turn.first_output, turn),
                          rows_of(expected[i / count % layers.size()], turn.first, turn)))
        << "call " << i / count << ", rank " << i % count << " of " << count;
  }
}

template <typename Base>
class OnHopper : public Base {
  void SetUp() override {
    if (const auto reason = why_skip_hopper()) GTEST_SKIP() << *reason;
  }
};

using PeersTest = OnHopper<BackendTest>;
MOEFUSE_TEST_ON(PeersTest, {gpu_backends().front()});

TEST_P(PeersTest, LayersShareABufferAndGiveTheBitsOfOneDevice) {
  expect_same_bits({plain_layer(), unusual_layer()}, 2, 12);
}

TEST_P(PeersTest, Mxfp4WithFp8ActivationsGivesTheBitsOfOneDevice) {
  expect_same_bits({mxfp4_layer()}, 2, 12);
}

TEST_P(PeersTest, LayersWithAScaleSkipRowsAsOneDeviceDoes) {
  const LayerSpec whole = scaled_layer().to(kGpu);
  const Tensor x = input(40);
  const Tensor skip = skip_every_third_row(x);
  const Tensor expected = output(40);
  Layer{whole}(x, expected, {}, {.skip = skip});

  const VirtualRanks ranks = ranks_for(whole, 2);
  const std::vector<PeerLayer> layers = ranks.layers(whole);
  const Tensor out = output(40);
  synchronize(kGpu);
  for (const int rank : {0, 1}) {
    const auto own = [&](const Tensor& all) { return all.slice(0, 20 * rank, 20 * rank + 20); };
    layers[rank](own(x), own(out), ranks.stream(rank), {.skip = own(skip)});
  }
  ranks.wait();
  EXPECT_TRUE(same_bits(out, expected));
}

TEST_P(PeersTest, GraphsFollowTheirInputs) {
  const LayerSpec whole = plain_layer().to(kGpu);
  const VirtualRanks ranks = ranks_for(whole, 2);
  const std::vector<PeerLayer> layers = ranks.layers(whole);
  const Tensor x = input(40);
  const Tensor out = output(40);
  std::vector<cuda::Graph> graphs;
  for (const int rank : {0, 1}) {
    const auto own = [&](const Tensor& rows) { return rows.slice(0, 7 * rank, 7 + 33 * rank); };
    graphs.emplace_back(0, ranks.stream(rank),
                        [&] { layers[rank](own(x), own(out), ranks.stream(rank)); });
  }
  for (const unsigned seed : {5, 6, 7}) {
    copy(random_input(40, kSpreadHidden, DType::kBF16, seed), x);
    for (const int rank : {0, 1}) graphs[rank].replay(ranks.stream(rank));
    ranks.wait();
    EXPECT_TRUE(same_bits(out, run(Layer(whole), x)));
  }
}

TEST_P(PeersTest, ARankThatIsLateFailsEveryRankAndHangsNone) {
  const LayerSpec whole = plain_layer().to(kGpu);
  const VirtualRanks ranks = ranks_for(whole, 2);
  const std::vector<PeerLayer> layers = ranks.layers(whole, 0.2);
  const Tensor x = input(5);
  for (const int rank : {0, 1}) {
    const Tensor out = zeros(DType::kBF16, x.shape).to(kGpu);
    layers[rank](x, out, ranks.stream(rank));
    ranks.wait();
    EXPECT_THAT(values_of(out).values, testing::Each(testing::IsNan()));
    const auto names_it =
        ThrowsMessage<DeviceError>(HasSubstr("rank 1 did not answer within 0.2 s"));
    EXPECT_THAT([&] { layers[rank].check(); }, names_it);
    EXPECT_THAT([&] { layers[rank](x, out, ranks.stream(rank)); }, names_it);
  }
}

TEST_P(PeersTest, TooManyTokensAreRefusedBeforeAnythingIsSent) {
  const LayerSpec whole = plain_layer().to(kGpu);
  const VirtualRanks ranks = ranks_for(whole, 2);
  const std::vector<PeerLayer> layers = ranks.layers(whole);
  const Tensor x = input(kMaxTokens + 1);
  EXPECT_THAT([&] { layers[0](x, x, ranks.stream(0)); },
              ThrowsMessage<ArgumentError>(HasSubstr("at most max_tokens = 300 tokens, got 301")));

  const Tensor expected = run(Layer(whole), x.slice(0, 0, 2));
  for (const int rank : {0, 1}) {
    layers[rank](x.slice(0, rank, rank + 1), x.slice(0, rank, rank + 1), ranks.stream(rank));
  }
  ranks.wait();
  EXPECT_TRUE(same_bits(x.slice(0, 0, 2), expected));
}

// Every slot goes to one expert of the last rank, or is skipped.
TEST_P(PeersTest, ExpertsTakeQuantisedTokensAndCountWhatTheyGet) {
  const LayerSpec whole = plain_layer().to(kGpu);
  const VirtualRanks ranks = ranks_for(whole, 2);
  const Tensor x = input(kMaxTokens);
  const Choice choice = {make_tensor(DType::kI64, {kMaxTokens, 3}, {7, -1, 7}).to(kGpu),
                         random_normal(DType::kF32, {kMaxTokens, 3}, 1, 1).to(kGpu)};
  const Tensor expected = run(Experts(whole.experts), x, choice);
  const Fp8Rows rows = {poisoned(DType::kF8E4M3, x.shape, kGpu),
                        poisoned(DType::kF32, {kMaxTokens, 3}, kGpu)};
  quantize(x, rows);
  synchronize(kGpu);

  std::vector<PeerExperts> experts;
  for (const int rank : {0, 1}) {
    experts.emplace_back(shard_of(whole, {rank, 2}).experts, whole.routing, ranks.peers(rank));
  }
  const std::array outs = {output(kMaxTokens), output(kMaxTokens)};
  const Tensor received = make_tensor(DType::kI32, {5}, {1}).to(kGpu);
  experts[0](rows, choice, outs[0], ranks.stream(0));
  experts[1](rows, choice, outs[1], ranks.stream(1), received);
  ranks.wait();
  for (const Tensor& out : outs) EXPECT_TRUE(same_bits(out, expected));
  EXPECT_THAT(ids_of(received).values, testing::ElementsAre(1, 1 + 4 * kMaxTokens, 1, 1, 1));
}

struct RankCount {
  std::string name;
  int count;
};

using ManyCallsTest = OnHopper<TableTest<RankCount>>;
MOEFUSE_TEST_TABLE(ManyCallsTest, std::vector<RankCount>({{"Two", 2}, {"Four", 4}, {"Eight", 8}}),
                   {gpu_backends().front()});

TEST_P(ManyCallsTest, GiveTheBitsOfOneDevice) {
  expect_same_bits({plain_layer()}, row().count, 1000);
}

TEST(PeerBuffers, HaveOneSizeOnEveryRankAndALimit) {
  const auto bytes = [](int rank, int max_tokens) {
    return PeerLayer::buffer_bytes(shard_of(plain_layer(), {rank, 8}), {rank, 8}, max_tokens);
  };
  EXPECT_EQ(bytes(0, kMaxTokens), bytes(7, kMaxTokens));
  EXPECT_THAT([&] { bytes(0, 1 << 20); },
              ThrowsMessage<ArgumentError>(HasSubstr("max_tokens: expected 1 to 16384")));
}

}  // namespace
}  // namespace moefuse::test
