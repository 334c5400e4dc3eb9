#include "cuda/runtime/device.h"

#include <gmock/gmock.h>

#include <numeric>
#include <thread>
#include <vector>

#include "core/refusal.h"
#include "cuda/jit/jit_fixture.h"
#include "cuda/launch/target.h"
#include "cuda/runtime/driver.h"
#include "support/gpu.h"

namespace moefuse::cuda {
namespace {

using testing::Each;
using testing::HasSubstr;
using testing::StartsWith;
using Numbers = std::vector<int>;

constexpr unsigned kSharedBytes = 200 * 1024;

constexpr const char* kKernels = R"cuda(
  struct AddParams { int* values; int amount; };

  // Passes each value through the far end of a large shared buffer.
  extern "C" __global__ void add(AddParams params) {
    extern __shared__ int staging[];
    volatile int& slot = staging[50000 + threadIdx.x];
    asm volatile("griddepcontrol.wait;" ::: "memory");
    int& value = params.values[blockIdx.x * blockDim.x + threadIdx.x];
    slot = value;
    value = slot + params.amount;
  }

  struct LoadParams { alignas(64) unsigned long long map[16]; int* out; };

  // Copies out shared memory after one thread has loaded a tile of 8 rows of 128 bytes.
  extern "C" __global__ void load_tile(const __grid_constant__ LoadParams params) {
    __shared__ alignas(1024) int tile[256];
    __shared__ unsigned long long arrival;
    const unsigned barrier = __cvta_generic_to_shared(&arrival);
    const unsigned destination = __cvta_generic_to_shared(tile);
    asm volatile("griddepcontrol.wait;"
                 "mbarrier.init.shared::cta.b64 [%0], 1;"
                 "fence.proxy.async;"
                 "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 1024;"
                 "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 "  [%1], [%2, {%3, %3}], [%0];"
                 "{ .reg .pred done;"
                 "  wait: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0;"
                 "  @!done bra wait; }"
                 :: "r"(barrier), "r"(destination), "l"(params.map), "r"(0) : "memory");
    for (int i = 0; i < 256; ++i) params.out[i] = tile[i];
  })cuda";

struct AddParams {
  void* values;
  int amount;
};

struct LoadParams {
  TensorMap map;
  void* out;
};

std::vector<char> test_cubin() { return nvrtc().build({"test", "", kKernels}, {}).cubin; }

Tensor counting_on_gpu(const Dims& shape) {
  const Tensor tensor = Tensor::empty(DType::kI32, shape);
  int* const data = static_cast<int*>(tensor.data);
  std::iota(data, data + tensor.num_elements(), 0);
  return tensor.to(Device::cuda());
}

Numbers download(const Tensor& tensor) {
  Numbers values(tensor.num_elements(), -1);
  copy(tensor, Tensor::view(values.data(), DType::kI32, tensor.shape));
  return values;
}

TEST(MissingGpu, IsExplainedAndAutoIsTheCpu) {
  if (device_count() > 0) GTEST_SKIP() << "there is a GPU";
  const std::string reason = why_unavailable(0).value();
  EXPECT_THAT(reason, testing::ContainsRegex("no NVIDIA driver|sees no GPU|cuInit|CUDA 12"));
  EXPECT_EQ(refusal<DeviceError>([] { find_device("cuda"); }), "cuda:0 cannot be used: " + reason);
  EXPECT_EQ(find_device("auto"), Device::cpu());
  EXPECT_THROW(Tensor::empty(DType::kF32, {1}, Device::cuda()), DeviceError);
  EXPECT_THROW(moefuse::synchronize(Device::cuda()), DeviceError);
}

TEST(TestKernels, Compile) {
  if (const auto reason = why_skip_nvrtc()) GTEST_SKIP() << *reason;
  EXPECT_FALSE(test_cubin().empty());
}

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = test::why_skip_gpu()) GTEST_SKIP() << *reason;
    stream_owner_ = create_stream(0);
    stream_ = {stream_owner_.get()};
  }

  std::shared_ptr<void> stream_owner_;
  Stream stream_;
};

TEST_F(Gpu, IsFoundAndDescribed) {
  EXPECT_EQ(find_device("auto"), Device::cuda(0));
  EXPECT_GT(device_info(0).multiprocessors, 0);
  EXPECT_GT(device_info(0).l2_bytes, 1 << 20);
  EXPECT_THAT(why_unavailable(device_count()).value(), StartsWith("expected a GPU index from 0"));
}

TEST_F(Gpu, LeavesAThreadWithoutAContextAsItWas) {
  cu::Handle current = this;
  std::thread([&] {
    allocate(0, 64);
    driver().context_get_current(&current);
  }).join();
  EXPECT_EQ(current, nullptr);
}

TEST_F(Gpu, CopiesSlicesInEveryDirection) {
  const Tensor wide = counting_on_gpu({2, 4});
  EXPECT_EQ(download(wide.slice(1, 1, 3)), (Numbers{1, 2, 5, 6}));
  copy(counting_on_gpu({2, 2}), wide.slice(1, 2, 4));
  Numbers column = {8, 9};
  copy(Tensor::view(column.data(), DType::kI32, {2, 1}), wide.slice(1, 0, 1));
  EXPECT_EQ(download(wide), (Numbers{8, 1, 0, 1, 9, 5, 2, 3}));
}

TEST_F(Gpu, GoesOnAfterRunningOutOfMemory) {
  EXPECT_THAT(refusal<DeviceError>([] { allocate(0, std::size_t{1} << 42); }),
              HasSubstr("cuda:0 is out of memory"));
  EXPECT_EQ(download(counting_on_gpu({2})), (Numbers{0, 1}));
}

TEST_F(Gpu, LoadsAllocatesAndFreesDuringACapture) {
  const std::vector<char> cubin = test_cubin();
  Tensor values;
  const Graph graph(0, stream_, [&] {
    EXPECT_TRUE(capture_of(0, stream_));
    allocate(0, 1 << 24);
    values = Tensor::empty(DType::kI32, {128}, Device::cuda());
    fill_bytes(0, values.data, 0xFF, values.num_bytes(), stream_);
    const Kernel add(0, cubin, "add", kSharedBytes);
    for (const int amount : {10, 200}) {
      const AddParams params{values.data, amount};
      add.launch({.blocks = 2, .threads = 64}, &params, stream_);
    }
  });
  EXPECT_FALSE(capture_of(0, stream_));
  graph.replay(stream_);
  EXPECT_GT(graph.timed_replay_us(stream_), 0.0);
  EXPECT_THAT(download(values), Each(209));
}

TEST_F(Gpu, ACaptureThatThrowsIsEnded) {
  const auto load_a_missing_kernel = [] { const Kernel absent(0, test_cubin(), "absent"); };
  EXPECT_THAT(refusal<DeviceError>([&] { const Graph graph(0, stream_, load_a_missing_kernel); }),
              StartsWith("kernel absent"));
  EXPECT_FALSE(capture_of(0, stream_));
}

TEST_F(Gpu, ATensorMapSwizzlesAndReadsZeroOutside) {
  constexpr int kRows = 6;
  const Tensor source = counting_on_gpu({kRows, 64});
  const Tensor out = Tensor::empty(DType::kI32, {8, 32}, Device::cuda());
  const LoadParams params{
      make_tensor_map(0, source.data, std::array<std::uint64_t, 2>{256, kRows},
                      std::array<std::uint64_t, 1>{256}, std::array<std::uint32_t, 2>{128, 8}),
      out.data};
  const ContextScope context(0);
  Kernel(0, test_cubin(), "load_tile").launch({.blocks = 1, .threads = 1}, &params, stream_);
  synchronize(0, stream_);

  // The row number flips the bits that number a row's 16-byte chunks.
  Numbers expected(8 * 32, 0);
  for (int row = 0; row < kRows; ++row) {
    for (int column = 0; column < 32; ++column) {
      expected[row * 32 + (column ^ (row * 4))] = row * 64 + column;
    }
  }
  EXPECT_EQ(download(out), expected);
}

}  // namespace
}  // namespace moefuse::cuda
