// Fixtures that run one test on each back end. GPU tests have "cuda" in their names, and are
// skipped where there is no usable GPU.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "moefuse/moefuse.h"
#include "reference/reference.h"

namespace moefuse::test {

inline constexpr Device kGpu = Device::cuda();

struct Backend {
  std::string name;
  Device device = {};
  // Of the experts' weights.
  DType format = DType::kF8E4M3;
  // The value of MOEFUSE_SWAP_AB, or null to leave it unset.
  const char* swap_ab = nullptr;

  bool is_gpu() const { return device.kind == DeviceKind::kCuda; }
  std::optional<std::string> why_unavailable() const;

  // These move their arguments to the device.
  Experts load(const ExpertsSpec& spec) const;
  Layer load(const LayerSpec& spec) const;
  Choice route(const Tensor& logits, const Routing& routing,
               const std::optional<Tensor>& selection_bias = {}) const;

  // Whether `out` is within the bounds that this back end promises.
  testing::AssertionResult is_accurate(const Tensor& out, const ExpertsSpec& spec, const Tensor& x,
                                       const Choice& choice) const;
  testing::AssertionResult is_accurate(const Tensor& out, const LayerSpec& spec, const Tensor& x,
                                       const reference::Ids& ids) const;
};

// Each plain weight format on the CPU; on the GPU, FP8 in each orientation, and BF16.
std::vector<Backend> every_backend();
std::vector<Backend> cpu_backends();
std::vector<Backend> gpu_backends();
std::vector<Backend> fp8_backends();
// For what formats and orientations have no part in.
std::vector<Backend> every_device();

// These move their arguments to the device, and return on the CPU what was written over poison.
Tensor run(const Experts& experts, const Tensor& x, const Choice& choice);
Tensor run(const Layer& layer, const Tensor& x);
Choice run_router(const Layer& layer, const Tensor& x);

inline std::ostream& operator<<(std::ostream& stream, const Backend& backend) {
  return stream << backend.name;
}

class BackendTest : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override {
    if (const auto reason = backend().why_unavailable()) GTEST_SKIP() << *reason;
  }
  static const Backend& backend() { return GetParam(); }
};

// One row of a table, which has a `name`, on one back end.
template <typename Row>
struct Case {
  Row row;
  Backend backend;

  friend std::ostream& operator<<(std::ostream& stream, const Case& test) {
    return stream << test.row.name << "_" << test.backend;
  }
};

template <typename Row>
auto cases(const std::vector<Row>& table, const std::vector<Backend>& backends) {
  std::vector<Case<Row>> all;
  for (const Row& row : table) {
    for (const Backend& backend : backends) all.push_back({row, backend});
  }
  return testing::ValuesIn(all);
}

template <typename Row>
class TableTest : public testing::TestWithParam<Case<Row>> {
 protected:
  void SetUp() override {
    if (const auto reason = backend().why_unavailable()) GTEST_SKIP() << *reason;
  }
  const Row& row() const { return this->GetParam().row; }
  const Backend& backend() const { return this->GetParam().backend; }
};

}  // namespace moefuse::test

#define MOEFUSE_TEST_ON(suite, backends) \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(backends), testing::PrintToStringParamName())

#define MOEFUSE_TEST_TABLE(suite, table, backends)                         \
  INSTANTIATE_TEST_SUITE_P(, suite, moefuse::test::cases(table, backends), \
                           testing::PrintToStringParamName())
