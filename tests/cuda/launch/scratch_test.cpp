// Where a call's scratch memory and counters come from, and how long they stay.
#include "cuda/runtime/scratch.h"

#include <gmock/gmock.h>

#include <chrono>
#include <set>
#include <thread>

#include "cuda/runtime/device.h"
#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

std::span<std::byte> bytes_of(const Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data), static_cast<std::size_t>(tensor.num_bytes())};
}

class ScratchTest : public BackendTest {
 protected:
  static Layer make_layer() { return backend().load(random_layer(kPlainLayer, DType::kF8E4M3)); }
  static Tensor input(int tokens) {
    return random_input(tokens, kPlainLayer.hidden, DType::kBF16).to(kGpu);
  }
  static Tensor dirty(std::size_t bytes) {
    return poisoned(DType::kBool, {static_cast<std::int64_t>(bytes)}, kGpu);
  }
};
MOEFUSE_TEST_ON(ScratchTest, {gpu_backends().front()});

TEST_P(ScratchTest, TheCallersMayBeDirtyAndIsNotOverrun) {
  constexpr int kMargin = 4096;
  const Layer layer = make_layer();
  for (const int tokens : {3, 100}) {
    const Tensor x = input(tokens);
    const Tensor expected = run(layer, x);
    const auto bytes = static_cast<std::int64_t>(layer.scratch_bytes(tokens));
    const Tensor memory = dirty(bytes + kMargin);
    layer(x, x, {}, {.scratch = bytes_of(memory).first(bytes)});
    EXPECT_TRUE(same_bits(x, expected));
    EXPECT_FALSE(same_bits(memory.slice(0, 0, kMargin), dirty(kMargin)));
    EXPECT_TRUE(same_bits(memory.slice(0, bytes, bytes + kMargin), dirty(kMargin)));

    constexpr std::int64_t kWords = cuda::kMaxCounterBytes / 4;
    void* const counters = cuda::ScratchLease(0, {}, {}).counters();
    EXPECT_TRUE(same_bits(Tensor::view(counters, DType::kI32, {kWords}, kGpu),
                          zeros(DType::kI32, {kWords})));
  }
}

TEST_P(ScratchTest, TooLittleOrMisalignedIsRefused) {
  const Layer layer = make_layer();
  const Tensor x = input(3);
  const Tensor memory = dirty(layer.scratch_bytes(3) + 1);
  EXPECT_THAT([&] { layer(x, x, {}, {.scratch = bytes_of(memory).first(1000)}); },
              ThrowsMessage<ArgumentError>(HasSubstr("scratch: expected at least")));
  EXPECT_THAT([&] { layer(x, x, {}, {.scratch = bytes_of(memory).subspan(1)}); },
              ThrowsMessage<ArgumentError>(HasSubstr("multiple of 256")));
}

TEST_P(ScratchTest, AGraphKeepsWhatItUsesThroughARelease) {
  const Layer layer = make_layer();
  const std::shared_ptr<void> owner = cuda::create_stream(0);
  const Stream stream{owner.get()};
  const Tensor x = input(4);
  const Tensor out = poisoned(x.dtype, x.shape, kGpu);
  const cuda::Graph graph(0, stream, [&] { layer(x, out, stream); });
  release_scratch();
  const Tensor bystander = dirty(8 << 20);
  graph.replay(stream);
  synchronize(kGpu, stream);
  EXPECT_TRUE(same_bits(out, run(layer, x)));
  EXPECT_TRUE(same_bits(bystander, dirty(8 << 20)));
}

TEST_P(ScratchTest, EachGraphHasCountersOfItsOwnUntilItEnds) {
  const Layer layer = make_layer();
  const std::shared_ptr<void> owner = cuda::create_stream(0);
  const Stream stream{owner.get()};
  const Tensor x = input(1);
  std::set<void*> seen;
  bool is_new = false;
  const auto capture = [&] {
    return cuda::Graph(0, stream, [&] {
      layer(x, x, stream);
      is_new = seen.insert(cuda::ScratchLease(0, stream, {}).counters()).second;
    });
  };
  {
    const std::array graphs = {capture(), capture()};
    EXPECT_EQ(seen.size(), 2U);
    synchronize(kGpu, stream);
  }
  // The driver ends a graph on a thread of its own.
  for (int tries = 0; is_new && tries < 100; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    capture();
    synchronize(kGpu, stream);
  }
  EXPECT_FALSE(is_new);
}

}  // namespace
}  // namespace moefuse::test
