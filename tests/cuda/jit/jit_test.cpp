#include <fstream>

#include "cuda/jit/jit_fixture.h"

namespace moefuse::cuda {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::ExitedWithCode;
using testing::HasSubstr;

using Jit = JitFixture;

TEST_F(Jit, GivesAHopperCubinAndTheAssemblersLog) {
  const Binary binary = build();
  EXPECT_EQ(std::string(binary.cubin.data(), 4), "\177ELF");
  EXPECT_THAT(binary.log,
              AllOf(HasSubstr("'scale' for 'sm_90a'"), HasSubstr("0 bytes spill stores"),
                    ContainsRegex("Used [0-9]+ registers")));
}

TEST_F(Jit, ASecondRealBuildHasTheLogToo) {
  folder_.clear();
  build();
  const Binary again = build();
  EXPECT_FALSE(again.from_cache);
  EXPECT_THAT(again.log, ContainsRegex("Used [0-9]+ registers"));
}

TEST_F(Jit, LogsASpill) {
  program_.source = R"(
    extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
      float held[64];
      for (int i = 0; i < 64; ++i) held[i] = x[i];
      for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
    })";
  EXPECT_THAT(build().log, AllOf(HasSubstr("warning"), ContainsRegex("[1-9][0-9]* bytes spill")));
}

TEST_F(Jit, LogsThatWgmmaWasSerialised) {
  program_.source = R"cuda(
    extern "C" __global__ void interrupted(float* x, unsigned long long tile) {
      float d[4] = {};
      asm volatile("wgmma.fence.sync.aligned;");
      for (int i = 0; i < x[4]; ++i) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 "
                     "{%0, %1, %2, %3}, %4, %4, 1, 1, 1;"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile));
        printf("a call in the pipeline");
      }
      asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
      for (int i = 0; i < 4; ++i) x[i] = d[i];
    })cuda";
  EXPECT_THAT(build().log, HasSubstr("wgmma.mma_async instructions are serialized"));
}

TEST_F(Jit, NeverFusesAMultiplyAndAdd) {
  const auto cubin_of = [this](const std::string& sum) {
    program_.source = "extern \"C\" __global__ void f(float* x) { x[0] = " + sum + "; }";
    return build().cubin;
  };
  EXPECT_NE(cubin_of("x[1] * x[2] + x[3]"), cubin_of("__fmaf_rn(x[1], x[2], x[3])"));
}

TEST_F(Jit, ARejectedProgramIsNamedAndNeverCached) {
  const std::array programs = {program_, Program{"broken", "", "int f() { return undeclared; }"}};
  Compiler compiler(headers_);
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT(refusal<DeviceError>([&] { compiler.compile(programs, folder_); }),
                AllOf(HasSubstr("the broken kernel"), HasSubstr("undeclared")));
  }
  EXPECT_EQ(files().size(), 1U);
}

TEST_F(Jit, IgnoresHeadersInTheWorkingDirectory) {
  const auto build_beside_a_header = [this] {
    std::filesystem::current_path(root_);
    std::ofstream("stray.h") << "int stray;";
    program_.source = "#include \"stray.h\"";
    std::_Exit(refusal<DeviceError>([this] { build(); }) == kAccepted ? 1 : 0);
  };
  EXPECT_EXIT(build_beside_a_header(), ExitedWithCode(0), "");
}

TEST_F(Jit, CompilesTheEmbeddedMathsIntoTheChosenFolder) {
  program_.source = R"(
    #include "math/activation.h"
    #include "math/scores.h"
    extern "C" __global__ void score(float* x) { *x = moefuse::math::sqrt_softplus(*x); })";
  const auto compile_there = [this] {
    setenv("MOEFUSE_CACHE_DIR", folder_.c_str(), 1);
    std::_Exit(compile({&program_, 1}).at(0).cubin.empty() ? 1 : 0);
  };
  ASSERT_EXIT(compile_there(), ExitedWithCode(0), "");
  EXPECT_EQ(files().size(), 1U);
}

TEST(EmbeddedHeaders, AreTheSourceFiles) {
  ASSERT_FALSE(embedded_headers().empty());
  for (const Header& header : embedded_headers()) {
    const char* const root =
        std::string_view(header.name).starts_with("moefuse/") ? "../include" : ".";
    std::ifstream file(std::filesystem::path(MOEFUSE_SOURCE_FOLDER) / root / header.name);
    if (!file) GTEST_SKIP() << "the tests were moved away from their sources";
    EXPECT_EQ(header.text, std::string(std::istreambuf_iterator<char>(file), {})) << header.name;
  }
}

void expect_cache_directory(const char* chosen, const char* xdg, const char* home,
                            const std::string& expected) {
  const auto print_it = [&] {
    setenv("MOEFUSE_CACHE_DIR", chosen, 1);
    setenv("XDG_CACHE_HOME", xdg, 1);
    setenv("HOME", home, 1);
    std::cerr << cache_directory().string();
    std::_Exit(0);
  };
  EXPECT_EXIT(print_it(), ExitedWithCode(0), testing::Eq(expected));
}

TEST(CacheDirectory, FollowsTheEnvironment) {
  expect_cache_directory("/chosen", "/xdg", "/home/me", "/chosen");
  expect_cache_directory("", "/xdg", "/home/me", "/xdg/moefuse");
  expect_cache_directory("", "relative", "/home/me", "/home/me/.cache/moefuse");
  expect_cache_directory("", "", "", "");
}

TEST(Nvrtc, ANamedLibraryThatIsMissingIsNotReplaced) {
  // A new process, which has not loaded NVRTC yet.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto print_refusal = [] {
    setenv("MOEFUSE_NVRTC", "/nowhere/libnvrtc.so.13", 1);
    std::cerr << refusal<DeviceError>(nvrtc);
    std::_Exit(0);
  };
  EXPECT_EXIT(print_refusal(), ExitedWithCode(0),
              "MOEFUSE_NVRTC: expected NVRTC's library file, got '/nowhere/libnvrtc.so.13'");
}

}  // namespace
}  // namespace moefuse::cuda
