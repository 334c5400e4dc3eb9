#include "moefuse/tensor.h"

#include <gtest/gtest.h>

#include <numeric>
#include <vector>

#include "core/refusal.h"
#include "moefuse/spec.h"

namespace moefuse {
namespace {

using enum DType;
using Numbers = std::vector<int>;

Tensor counting(const Dims& shape) {
  Tensor tensor = Tensor::empty(kI32, shape);
  int* const data = static_cast<int*>(tensor.data);
  std::iota(data, data + tensor.num_elements(), 0);
  return tensor;
}

Numbers elements(const Tensor& tensor) {
  Numbers packed(tensor.num_elements(), -1);
  copy(tensor, Tensor::view(packed.data(), kI32, tensor.shape));
  return packed;
}

TEST(Tensor, ViewIsPackedAndRowMajor) {
  const Tensor tensor = Tensor::view(nullptr, kBF16, {512, 4096, 2048});
  EXPECT_EQ(tensor.strides, Dims({4096 * 2048, 2048, 1}));
  EXPECT_EQ(tensor.num_bytes(), std::int64_t{1} << 33);
  EXPECT_TRUE(tensor.is_packed());
  EXPECT_TRUE(tensor.slice(0, 3, 5).is_packed());
  EXPECT_FALSE(tensor.slice(2, 0, 64).is_packed());
  EXPECT_TRUE(tensor[0].slice(0, 7, 8).slice(1, 0, 64).is_packed());
}

TEST(Tensor, RefusesImpossibleShapesAndSlices) {
  const auto view_of = [](std::vector<std::int64_t> shape) {
    return refusal([&] { Tensor::view(nullptr, kF32, Dims(shape)); });
  };
  EXPECT_EQ(view_of({1, 1, 1, 1, 1}), "shape: expected at most 4 axes, got 5");
  EXPECT_EQ(view_of({2, -1}),
            "shape: expected sizes from 0 up that total under 2^63 bytes, got [2, -1]");
  EXPECT_NE(view_of({1LL << 31, 1LL << 31}), kAccepted);

  const Tensor tensor = counting({2, 3});
  EXPECT_EQ(refusal([&] { tensor.slice(1, 2, 4); }),
            "slice: expected a range inside [2, 3], got [2, 4) on axis 1");
  EXPECT_THROW(tensor.slice(2, 0, 1), ArgumentError);
  EXPECT_THROW(tensor[2], ArgumentError);
  EXPECT_THROW(tensor[-1], ArgumentError);
}

TEST(Tensor, EmptyIsAlignedAndLivesAsLongAsAnyView) {
  for (const std::int64_t size : {0, 1, 17, 100000}) {
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(Tensor::empty(kF8E4M3, {size}).data) % 64, 0U);
  }
  Tensor row = counting({2, 3})[1];
  const std::weak_ptr<const void> memory = row.owner;
  EXPECT_EQ(elements(row), (Numbers{3, 4, 5}));
  row = {};
  EXPECT_TRUE(memory.expired());
}

TEST(Tensor, ToItsOwnDeviceIsTheSameView) {
  const Tensor tensor = counting({2, 3}).slice(1, 1, 3);
  EXPECT_EQ(tensor.to(Device::cpu()).data, tensor.data);
  const LayerSpec spec{.experts = {.down_bias = tensor}, .shared = ExpertsSpec{.down = tensor}};
  EXPECT_EQ(spec.to(Device::cpu()).experts.down_bias->data, tensor.data);
  EXPECT_EQ(spec.to(Device::cpu()).shared->down.strides, tensor.strides);
}

TEST(Copy, ReadsAnyOuterStrides) {
  const Tensor cube = counting({2, 3, 4});
  EXPECT_EQ(elements(cube.slice(2, 3, 4)), (Numbers{3, 7, 11, 15, 19, 23}));
  EXPECT_EQ(elements(cube.slice(1, 2, 3)), (Numbers{8, 9, 10, 11, 20, 21, 22, 23}));
  EXPECT_EQ(elements(cube.slice(1, 1, 3).slice(2, 0, 2)), (Numbers{4, 5, 8, 9, 16, 17, 20, 21}));
  EXPECT_EQ(elements(cube[1][2][3]), Numbers{23});
  EXPECT_EQ(elements(cube.slice(1, 0, 0)), Numbers{});

  Tensor rows = counting({3, 2}).slice(0, 2, 3);
  rows.shape = {3, 2};
  rows.strides = {-2, 1};
  EXPECT_EQ(elements(rows), (Numbers{4, 5, 2, 3, 0, 1}));
  rows.strides = {0, 1};
  EXPECT_EQ(elements(rows), (Numbers{4, 5, 4, 5, 4, 5}));
}

TEST(Copy, LeavesTheRestOfAWiderDestination) {
  const Tensor wide = counting({2, 4});
  copy(counting({2, 2}), wide.slice(1, 2, 4));
  EXPECT_EQ(elements(wide), (Numbers{0, 1, 0, 1, 4, 5, 2, 3}));
}

TEST(Copy, RefusesAMismatch) {
  const Tensor source = counting({2, 2});
  const auto copy_to = [&](const Tensor& to) { return refusal([&] { copy(source, to); }); };
  Tensor transposed = counting({2, 2});
  transposed.strides = {1, 2};
  EXPECT_EQ(copy_to(counting({4})), "destination: expected shape of source = [2, 2], got [4]");
  EXPECT_EQ(copy_to(Tensor::empty(kF32, {2, 2})),
            "destination: expected dtype int32, like source, got float32");
  EXPECT_EQ(copy_to(Tensor::view(nullptr, kI32, {2, 2})),
            "destination: expected data for shape [2, 2], got a null pointer");
  EXPECT_THROW(copy(source, transposed), ArgumentError);
  EXPECT_THROW(copy(transposed, source), ArgumentError);
}

TEST(FindDevice, RefusesOtherNames) {
  EXPECT_EQ(find_device("cpu"), Device::cpu());
  for (const std::string name :
       {"", "gpu", "CPU", "cuda:", "cuda:-1", "cuda:1x", "cuda:9999999999"}) {
    EXPECT_EQ(refusal([&] { find_device(name); }),
              "device: expected auto, cpu, cuda or cuda:N, got '" + name + "'");
  }
}

TEST(Tensor, TransposedExchangesTheLastTwoAxes) {
  const Tensor view = Tensor::view(nullptr, DType::kBF16, {2, 3, 4}).transposed();
  EXPECT_EQ(view.shape, (Dims{2, 4, 3}));
  EXPECT_EQ(view.strides, (Dims{12, 1, 4}));
  EXPECT_THROW(view[0][0].transposed(), ArgumentError);
}

}  // namespace
}  // namespace moefuse
