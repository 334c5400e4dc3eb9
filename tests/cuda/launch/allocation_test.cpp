// What a warm call allocates. This replaces operator new, so it is a program of its own.
#include <algorithm>
#include <cstdlib>
#include <new>

#include "cuda/runtime/device.h"
#include "cuda/runtime/scratch.h"
#include "support/backends.h"
#include "support/specs.h"
#include "support/tensors.h"

namespace {
thread_local int heap_allocations = 0;
}  // namespace

void* operator new(std::size_t bytes) {
  ++heap_allocations;
  if (void* const memory = std::malloc(std::max<std::size_t>(bytes, 1))) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

namespace moefuse::test {
namespace {

template <typename Work>
int heap_allocations_of(Work work) {
  const int before = heap_allocations;
  work();
  return heap_allocations - before;
}

TEST(HeapCounter, SeesTheLibrary) {
  EXPECT_GT(heap_allocations_of([] { Tensor::empty(DType::kF32, {1}); }), 0);
}

using WarmCalls = BackendTest;
MOEFUSE_TEST_ON(WarmCalls, {gpu_backends().front()});

TEST_P(WarmCalls, LayersShareAStreamsWorkspaceAndAllocateNothing) {
  const Layer first = backend().load(random_layer(kPlainLayer, DType::kF8E4M3));
  const Layer second = backend().load(random_layer(kPlainLayer, DType::kF8E4M3));
  const std::shared_ptr<void> owner = cuda::create_stream(0);
  const Stream stream{owner.get()};
  const auto workspace = [&] { return cuda::ScratchLease(0, stream, {}).data(); };
  const Tensor x = random_input(4096, kPlainLayer.hidden, DType::kBF16).to(kGpu);
  const Tensor out = poisoned(DType::kBF16, x.shape, kGpu);

  first(x, out, stream);
  second.warm();
  const void* const grown = workspace();
  ASSERT_NE(grown, nullptr);
  for (const int tokens : {1, 8, 64, 512, 4096}) {
    const auto call_both = [&] {
      first(x.slice(0, 0, tokens), out.slice(0, 0, tokens), stream);
      second(x.slice(0, 0, tokens), out.slice(0, 0, tokens), stream);
    };
    EXPECT_EQ(heap_allocations_of(call_both), 0) << tokens;
    EXPECT_EQ(workspace(), grown) << tokens;
  }
  synchronize(kGpu, stream);
}

}  // namespace
}  // namespace moefuse::test
