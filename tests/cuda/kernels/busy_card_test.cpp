// A layer beside another stream's kernel that holds half of the multiprocessors until told to stop.
#include <atomic>
#include <chrono>
#include <span>

#include "cuda/jit/jit_fixture.h"
#include "cuda/runtime/device.h"
#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace moefuse::test {
namespace {

// Leaves no room for one of the layer's blocks.
constexpr unsigned kHeldSharedBytes = 200 * 1024;
constexpr int kHolding = 1;
constexpr int kRelease = 2;

// Each block sets its word in host memory to kHolding, and waits some seconds for it to change.
constexpr const char* kHolder = R"cuda(
  extern "C" __global__ void hold(volatile int* states) {
    volatile int& state = states[blockIdx.x];
    state = 1;
    __threadfence_system();
    const long long start = clock64();
    while (state == 1) {
      if (clock64() - start > 10'000'000'000) state = -1;
    }
  })cuda";

std::vector<char> holder_cubin() { return cuda::nvrtc().build({"hold", "", kHolder}, {}).cubin; }

TEST(Holder, Compiles) {
  if (const auto reason = cuda::why_skip_nvrtc()) GTEST_SKIP() << *reason;
  EXPECT_FALSE(holder_cubin().empty());
}

using BusyCard = BackendTest;
MOEFUSE_TEST_ON(BusyCard, {gpu_backends().front()});

TEST_P(BusyCard, ALayerFinishesWhileSomeOfItsBlocksCannotStart) {
  const Layer layer = backend().load(random_layer(kPlainLayer, DType::kF8E4M3));
  const cuda::Kernel holder(0, holder_cubin(), "hold", kHeldSharedBytes);
  const std::array streams = {cuda::create_stream(0), cuda::create_stream(0)};
  const Stream own{streams[0].get()};
  const Stream other{streams[1].get()};
  const unsigned blocks = cuda::device_info(0).multiprocessors / 2;
  const std::shared_ptr<void> memory = cuda::allocate_mapped(0, blocks * sizeof(int));
  const std::span states(static_cast<int*>(memory.get()), blocks);

  for (const int tokens : {1, 20, 2000}) {
    const Tensor x = random_input(tokens, kPlainLayer.hidden, DType::kBF16).to(kGpu);
    const Tensor expected = poisoned(DType::kBF16, x.shape, kGpu);
    const Tensor out = poisoned(DType::kBF16, x.shape, kGpu);
    // This call grows the stream's scratch memory, which may wait for the whole device.
    layer(x, expected, own);
    synchronize(kGpu, own);

    std::ranges::fill(states, 0);
    const cuda::ContextScope context(0);
    const int* const argument = states.data();
    holder.launch({.blocks = blocks, .threads = 1}, &argument, other);
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
    for (int& state : states) {
      while (std::atomic_ref(state) == 0) ASSERT_LT(std::chrono::steady_clock::now(), deadline);
    }

    layer(x, out, own);
    synchronize(kGpu, own);
    for (int& state : states) EXPECT_EQ(std::atomic_ref(state).exchange(kRelease), kHolding);
    synchronize(kGpu, other);
    EXPECT_TRUE(same_bits(out, expected)) << tokens;
  }
}

}  // namespace
}  // namespace moefuse::test
