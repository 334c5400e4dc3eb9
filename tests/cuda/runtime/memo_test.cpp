#include "cuda/runtime/memo.h"

#include <gtest/gtest.h>

#include <array>
#include <future>
#include <stdexcept>

namespace moefuse::cuda {
namespace {

TEST(Memo, ThreadsShareOneValueForEachKey) {
  constexpr int kKeys = 200;
  Memo<int, int> memo;
  int made = 0;
  const auto addresses = [&] {
    std::array<const int*, kKeys> found{};
    for (int key = 0; key < kKeys; ++key) found[key] = &memo.get(key, [&] { return made++; });
    return found;
  };
  std::future other = std::async(std::launch::async, addresses);
  const std::array found = addresses();
  EXPECT_EQ(found, other.get());
  EXPECT_EQ(made, kKeys);
  for (int key = 0; key < kKeys; ++key) EXPECT_EQ(*found[key], key);
}

TEST(Memo, ThreadsFindKnownValuesWhileAnotherIsMade) {
  Memo<int, int> memo;
  memo.get(1, [] { return 10; });
  const auto find_first = [&] { return memo.get(1, [] { return 0; }); };
  EXPECT_EQ(memo.get(2, [&] { return 2 * std::async(std::launch::async, find_first).get(); }), 20);
}

TEST(Memo, AFailureIsNotRemembered) {
  Memo<int, int> memo;
  EXPECT_THROW(memo.get(1, []() -> int { throw std::runtime_error("no"); }), std::runtime_error);
  EXPECT_EQ(memo.get(1, [] { return 10; }), 10);
}

}  // namespace
}  // namespace moefuse::cuda
