#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <future>
#include <latch>

#include "cuda/jit/jit_fixture.h"

namespace moefuse::cuda {
namespace {

namespace fs = std::filesystem;
using testing::ExitedWithCode;

class KernelCache : public JitFixture {
 protected:
  // Leaves the cache as it is.
  std::vector<char> expected_cubin() const { return nvrtc().build(program_, headers_).cubin; }

  void expect_one_rebuild(const std::vector<char>& cubin) const {
    for (const bool from_cache : {false, true}) {
      const Binary binary = build();
      EXPECT_EQ(binary.from_cache, from_cache);
      EXPECT_EQ(binary.cubin, cubin);
    }
  }

  // For a child process. A fault there must not return into the tests.
  [[noreturn]] void exit_after_build(const std::vector<char>& cubin) const noexcept {
    std::_Exit(build().cubin == cubin ? 0 : 1);
  }

  // A write past the limit stops there, and raises SIGXFSZ.
  [[noreturn]] void build_with_file_limit(const std::vector<char>& cubin) const {
    const rlimit none{0, 0};
    const rlimit half{cubin.size() / 2, cubin.size() / 2};
    setrlimit(RLIMIT_CORE, &none);
    setrlimit(RLIMIT_FSIZE, &half);
    exit_after_build(cubin);
  }
};

TEST_F(KernelCache, AHitHasTheCubinAndTheLog) {
  const Binary cold = build();
  const Binary warm = build();
  EXPECT_FALSE(cold.from_cache);
  EXPECT_TRUE(warm.from_cache);
  EXPECT_EQ(warm.cubin, cold.cubin);
  EXPECT_EQ(warm.log, cold.log);
}

TEST_F(KernelCache, AChangedHeaderOrParameterIsAnotherKernel) {
  const Binary first = build();
  headers_[0].text = "#pragma once\nconstexpr float kFactor = 4.0F;";
  EXPECT_NE(expected_cubin(), first.cubin);
  expect_one_rebuild(expected_cubin());
  program_.source[program_.source.find('1')] = '7';
  expect_one_rebuild(expected_cubin());
  EXPECT_EQ(files().size(), 3U);
}

TEST_F(KernelCache, AnotherKeysEntryUnderTheSameNameIsRebuilt) {
  const Binary first = build();
  const fs::path entry = files().at(0);
  fs::remove(entry);
  program_.source[program_.source.find('1')] = '7';
  build();
  fs::rename(files().at(0), entry);
  program_.source[program_.source.find('7')] = '1';
  expect_one_rebuild(first.cubin);
}

TEST_F(KernelCache, AnEntryThatIsCutShortIsRebuilt) {
  const Binary first = build();
  const fs::path entry = files().at(0);
  for (std::size_t cut = 0; cut < 4; ++cut) {
    // The log gives the time that compiling took, so each entry has its own size.
    const std::uintmax_t size = fs::file_size(entry);
    fs::resize_file(entry, std::array<std::uintmax_t, 4>{0, size / 2, size - 1, size + 1}[cut]);
    expect_one_rebuild(first.cubin);
  }
}

TEST_F(KernelCache, AnEntryWithAFlippedBitIsRebuilt) {
  const Binary first = build();
  const fs::path entry = files().at(0);
  const auto size = static_cast<std::streamoff>(fs::file_size(entry));
  const std::streamoff in_log = -std::ssize(first.cubin) - 40;
  // Some count from the end, since the log has the compile's time and so changes its length.
  for (const std::streamoff at : std::vector<std::streamoff>{9, in_log, size / 2, -24, -9, -1}) {
    const std::ios::seekdir from = at < 0 ? std::ios::end : std::ios::beg;
    std::fstream file(entry, std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(at, from).get();
    ASSERT_TRUE(file.seekp(at, from).put(static_cast<char>(byte ^ 1)).flush());
    expect_one_rebuild(first.cubin);
  }
}

TEST_F(KernelCache, SixteenProcessesOnAnEmptyCacheAgree) {
  const std::vector<char> cubin = expected_cubin();
  std::array<pid_t, 16> children{};
  for (pid_t& child : children) {
    child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) exit_after_build(cubin);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  EXPECT_EQ(files().size(), 1U);
  const Binary kept = build();
  EXPECT_TRUE(kept.from_cache);
  EXPECT_EQ(kept.cubin, cubin);
}

TEST_F(KernelCache, ABuilderThatIsKilledAsItWritesLeavesNoEntry) {
  const std::vector<char> cubin = expected_cubin();
  const auto die_midway = [&] {
    std::signal(SIGXFSZ, SIG_DFL);
    build_with_file_limit(cubin);
  };
  ASSERT_EXIT(die_midway(), testing::KilledBySignal(SIGXFSZ), "");
  ASSERT_EQ(files().size(), 1U);
  EXPECT_EQ(files()[0].extension(), ".tmp");
  expect_one_rebuild(cubin);
}

TEST_F(KernelCache, AFailedWriteLeavesNothing) {
  const std::vector<char> cubin = expected_cubin();
  const auto run_out_of_room = [&] {
    std::signal(SIGXFSZ, SIG_IGN);
    build_with_file_limit(cubin);
  };
  ASSERT_EXIT(run_out_of_room(), ExitedWithCode(0), "");
  EXPECT_THAT(files(), testing::IsEmpty());
}

TEST_F(KernelCache, AReadOnlyFolderServesHitsAndToleratesMisses) {
  build();
  const Program cached = program_;
  program_.source += "\n";
  const std::vector<char> cubin = expected_cubin();
  const auto use_as_a_reader = [&] {
    // Permissions do not bind root.
    constexpr uid_t kNobody = 65534;
    if (geteuid() == 0 && setuid(kNobody) != 0) std::_Exit(2);
    if (!Compiler(headers_).compile({&cached, 1}, folder_).at(0).from_cache) std::_Exit(3);
    exit_after_build(cubin);
  };
  for (const fs::path& path : {fs::path(root_), folder_, files().at(0)}) {
    fs::permissions(path, fs::perms{0555});
  }
  EXPECT_EXIT(use_as_a_reader(), ExitedWithCode(0), "");
  EXPECT_EQ(files().size(), 1U);
  for (const fs::path& path : {fs::path(root_), folder_})
    fs::permissions(path, fs::perms::owner_all);
}

TEST_F(KernelCache, AFolderThatCannotExistCostsOneBuildForEachProcess) {
  std::ofstream(folder_) << "a file";
  Compiler compiler(headers_);
  for (const bool from_cache : {false, true}) {
    EXPECT_EQ(compiler.compile({&program_, 1}, folder_ / "below").at(0).from_cache, from_cache);
  }
}

TEST_F(KernelCache, RacingThreadsBuildEachProgramOnce) {
  constexpr int kThreads = 8;
  std::array programs = {program_, program_};
  programs[1].source[program_.source.find('1')] = '7';
  Compiler compiler(headers_);
  std::latch start(kThreads);
  std::array<std::future<std::vector<Binary>>, kThreads> threads;
  for (auto& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      start.arrive_and_wait();
      return compiler.compile(programs, {});
    });
  }
  const std::vector<char> cubin = expected_cubin();
  int builds = 0;
  for (auto& thread : threads) {
    const std::vector<Binary> binaries = thread.get();
    EXPECT_EQ(binaries.at(0).cubin, cubin);
    EXPECT_NE(binaries.at(1).cubin, cubin);
    for (const Binary& binary : binaries) builds += binary.from_cache ? 0 : 1;
  }
  EXPECT_EQ(builds, 2);
}

}  // namespace
}  // namespace moefuse::cuda
