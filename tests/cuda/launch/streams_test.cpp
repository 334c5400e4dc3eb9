// Layers under graphs, streams and threads.
#include <array>
#include <cstring>
#include <future>
#include <random>

#include "cuda/kernels/params/arguments.h"
#include "cuda/runtime/device.h"
#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

constexpr int kHidden = kPlainLayer.hidden;

struct OwnedStream {
  std::shared_ptr<void> owner = cuda::create_stream(0);
  Stream stream{owner.get()};

  void wait() const { synchronize(kGpu, stream); }
};

// Tensors that are ready for work on any stream.
Tensor input(int tokens, unsigned seed = 2) {
  return random_input(tokens, kHidden, DType::kBF16, seed).to(kGpu);
}
Tensor output(int tokens) { return poisoned(DType::kBF16, {tokens, kHidden}, kGpu); }

class Streams : public BackendTest {
 protected:
  static Layer make_layer(unsigned seed = 1) {
    LayerSpec spec = random_layer(kPlainLayer, DType::kF8E4M3);
    spec.experts = random_experts({kPlainLayer.routing.num_experts, kHidden, kPlainLayer.inner},
                                  DType::kF8E4M3, seed);
    return backend().load(spec);
  }
};

// The layer's first call is the captured one, so it also loads kernels and allocates there.
TEST_P(Streams, ACapturedWorkspaceOutlivesLargerCalls) {
  const Layer layer = make_layer();
  const OwnedStream side;
  const Tensor x = input(4);
  const Tensor out = output(4);
  const cuda::Graph graph(0, side.stream, [&] { layer(x, out, side.stream); });

  const Tensor large = input(4096);
  layer(large, large, side.stream);
  side.wait();
  const Tensor bystander = poisoned(DType::kI32, {1 << 22}, kGpu);
  graph.replay(side.stream);
  side.wait();
  EXPECT_TRUE(same_bits(out, run(layer, x)));
  EXPECT_TRUE(same_bits(bystander, poisoned(DType::kI32, {1 << 22})));
}

TEST_P(Streams, PaddingRowsOfAGraphLeaveTheOthersAlone) {
  const Layer layer = make_layer();
  const Tensor x = input(16);
  const Tensor expected = run(layer, x.slice(0, 0, 3));
  const OwnedStream side;
  const Tensor out = output(16);
  const cuda::Graph graph(0, side.stream, [&] { layer(x, out, side.stream); });
  for (const double padding : {0.0, kNan, 1e30}) {
    fill(x.slice(0, 3, 16), padding);
    graph.replay(side.stream);
    side.wait();
    EXPECT_TRUE(same_bits(out.slice(0, 0, 3), expected)) << padding;
  }
}

TEST_P(Streams, AReplaySeesNewWeights) {
  const Layer layer = make_layer(1);
  const Layer updated = make_layer(7);
  const OwnedStream side;
  const Tensor x = input(40);
  const Tensor out = output(40);
  const cuda::Graph graph(0, side.stream, [&] { layer(x, out, side.stream); });
  graph.replay(side.stream);
  side.wait();

  const ExpertsSpec& from = updated.spec().experts;
  const ExpertsSpec& to = layer.spec().experts;
  copy(from.gate_up, to.gate_up);
  copy(from.down, to.down);
  copy(*from.gate_up_scale, *to.gate_up_scale);
  copy(*from.down_scale, *to.down_scale);
  graph.replay(side.stream);
  side.wait();
  EXPECT_TRUE(same_bits(out, run(updated, x)));
}

// With 8 of 16 experts chosen by their logits, x and -x have none in common.
TEST_P(Streams, ReplaysFollowTheCurrentInput) {
  const Layer layer = make_layer();
  std::vector<double> values = values_of(input(1)).values;
  const Tensor first = make_tensor(DType::kBF16, {1, kHidden}, values);
  for (double& value : values) value = -value;
  const std::array inputs = {first, make_tensor(DType::kBF16, {1, kHidden}, values)};
  const std::array expected = {run(layer, inputs[0]), run(layer, inputs[1])};

  const OwnedStream side;
  const Tensor x = output(1);
  const Tensor out = output(1);
  const cuda::Graph graph(0, side.stream, [&] { layer(x, out, side.stream); });
  for (int replay = 0; replay < 10000; ++replay) {
    copy(inputs[replay % 2], x);
    graph.replay(side.stream);
    side.wait();
    ASSERT_TRUE(same_bits(out, expected[replay % 2])) << replay;
  }
}

// Each kernel wants every multiprocessor, so both run with some of their blocks not resident.
TEST_P(Streams, OverlappingCallsGiveTheSerialBits) {
  constexpr int kCalls = 1000;
  const OwnedStream shared;
  const auto stress = [&](const Layer& layer, int tokens, Stream stream) {
    const Tensor x = input(tokens, tokens);
    const Tensor expected = run(layer, x);
    const Tensor out = output(kCalls * tokens);
    const auto part = [&](int call) { return out.slice(0, call * tokens, (call + 1) * tokens); };
    for (int call = 0; call < kCalls; ++call) layer(x, part(call), stream);
    synchronize(kGpu, stream);
    for (int call = 0; call < kCalls; ++call) ASSERT_TRUE(same_bits(part(call), expected)) << call;
  };
  const OwnedStream own;
  std::array jobs = {std::async(std::launch::async, stress, make_layer(1), 5, shared.stream),
                     std::async(std::launch::async, stress, make_layer(2), 40, shared.stream),
                     std::async(std::launch::async, stress, make_layer(3), 200, own.stream)};
  for (auto& job : jobs) job.get();
}

// Every batch size, and so every tile width and every tiling of the router GEMM.
TEST_P(Streams, EveryBatchSizeGivesTheSameBitsWithTheWarmedKernels) {
  const Layer layer = make_layer();
  layer.warm();
  // One more than the small tiles on wgmma take at once, so the large ones serve the whole batch.
  const int most =
      cuda::device_info(0).multiprocessors * cuda::tile_of(cuda::LogitsMethod::kSmallWgmma).tokens +
      1;
  const Tensor x = input(most);
  const Tensor expected = run(layer, x);
  const Tensor out = output(most);
  for (int tokens = 1; tokens < most; tokens += 1 + tokens / 300) {
    layer(x.slice(0, 0, tokens), out.slice(0, 0, tokens));
    ASSERT_TRUE(same_bits(out.slice(0, 0, tokens), expected.slice(0, 0, tokens))) << tokens;
  }
}

MOEFUSE_TEST_ON(Streams, gpu_backends());

class FullStreams : public Streams {};
MOEFUSE_TEST_ON(FullStreams, {gpu_backends().front()});

TEST_P(FullStreams, AHundredThousandCallsOfRandomSizesGiveTheSameBits) {
  constexpr std::int64_t kPool = 1024;
  constexpr int kCallsAtOnce = 1000;
  const Layer layer = make_layer();
  const Tensor x = input(kPool);
  const Tensor expected = run(layer, x);
  const Tensor out = output(kCallsAtOnce * kPool / 8);
  std::mt19937 random(1);
  for (int round = 0; round < 100; ++round) {
    std::vector<std::array<std::int64_t, 3>> calls;
    std::int64_t row = 0;
    for (int call = 0; call < kCallsAtOnce; ++call) {
      const std::int64_t tokens =
          1 + static_cast<std::int64_t>(random() % (call % 50 == 0 ? kPool : 32));
      const auto first = static_cast<std::int64_t>(random() % (kPool - tokens + 1));
      layer(x.slice(0, first, first + tokens), out.slice(0, row, row + tokens));
      calls.push_back({first, tokens, row});
      row += tokens;
    }
    const Tensor results = out.slice(0, 0, row).to(Device::cpu());
    for (const auto [first, tokens, at] : calls) {
      ASSERT_EQ(
          std::memcmp(results[at].data, expected[first].data, tokens * expected[0].num_bytes()), 0)
          << tokens << " tokens in round " << round;
    }
  }
}

}  // namespace
}  // namespace moefuse::test
