#pragma once

#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/refusal.h"
#include "cuda/jit/compiler.h"
#include "cuda/jit/nvrtc.h"
#include "support/gpu.h"

namespace moefuse::cuda {

// An NVRTC that was asked for by name is never a reason to skip: its tests run, and fail.
inline std::optional<std::string> why_skip_nvrtc() {
  std::string missing = refusal<DeviceError>(nvrtc);
  if (missing == kAccepted || !path_from_environment("MOEFUSE_NVRTC").empty()) return std::nullopt;
  if (test::gpu_is_required()) return std::nullopt;
  return missing;
}

// A small program with headers of its own, and an empty cache folder. Skips without NVRTC.
class JitFixture : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_NE(mkdtemp(root_.data()), nullptr);
    folder_ = std::filesystem::path(root_) / "kernel caché";
    if (const auto reason = why_skip_nvrtc()) GTEST_SKIP() << *reason;
  }

  void TearDown() override { std::filesystem::remove_all(root_); }

  // As a new process would: with nothing in memory.
  Binary build() const { return Compiler(headers_).compile({&program_, 1}, folder_).at(0); }

  std::vector<std::filesystem::path> files() const {
    return {std::filesystem::directory_iterator(folder_), {}};
  }

  std::string root_ = testing::TempDir() + "moefuse-XXXXXX";
  std::filesystem::path folder_;
  std::vector<Header> headers_ = {
      {"test/factor.h", "#pragma once\nconstexpr float kFactor = 2.0F;"},
      {"test/scale.cuh", R"(#include "test/factor.h"
                            extern "C" __global__ void scale(float* x) { *x *= kFactor + kExtra; })"}};
  Program program_ = {"scale", "", "constexpr int kExtra = 1;\n#include \"test/scale.cuh\""};
};

}  // namespace moefuse::cuda
