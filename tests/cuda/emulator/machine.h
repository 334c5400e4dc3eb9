// The threads of the running launches, as coroutines that take turns in a seeded random order.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string_view>
#include <variant>
#include <vector>

#include "cuda/emulator/interface.h"

namespace moefuse::emulator {

inline constexpr int kLanes = 32;
inline constexpr int kMultiprocessors = 10;

[[noreturn]] void fault(std::string_view what);

struct Arguments;
using Lanes = std::array<Arguments*, kLanes>;
using Action = std::function<void()>;

// A count that threads can sleep on until it changes.
using Signal = std::uint32_t;

struct Meeting {
  int arrived = 0;
  Signal completed = 0;
};

struct Warp {
  Meeting meeting;
  Lanes lanes{};
  // wgmma, which takes effect only when it is waited for.
  std::vector<Action> uncommitted;
  std::deque<std::vector<Action>> committed;
};

struct MemoryBarrier {
  int expected = 0;
  int pending = 0;
  int bytes = 0;
  Signal phase = 0;
};

struct Launch;

struct Block {
  struct alignas(1024) Kilobyte {
    std::array<char, 1024> bytes;
  };

  const Launch* launch = nullptr;
  std::vector<Kilobyte> shared;
  std::vector<Warp> warps;
  std::map<std::uint32_t, MemoryBarrier> barriers;
  std::array<Meeting, 16> named_barriers;
  // At each of those: whether a thread has voted no so far, and whether one did in the last vote.
  std::array<bool, 16> has_veto{};
  std::array<bool, 16> had_veto{};
  std::vector<Block*> cluster;
  Meeting cluster_meeting;
  unsigned rank = 0;
  int threads = 0;
  int running = 0;
};

struct Thread {
  Position position{};
  Block* block = nullptr;
  // cp.async that no arrival waits for yet, and when the last that one does will land.
  std::vector<Action> copies;
  std::uint64_t copies_due = 0;
  // Where each group ends in `copies`.
  std::vector<std::size_t> group_ends;

  int lane() const { return static_cast<int>(position.thread.x % kLanes); }
  int warp_number() const { return static_cast<int>(position.thread.x / kLanes); }
  Warp& warp() const { return block->warps[warp_number()]; }
};

Thread& self();
void yield();
void sleep_until_changed(const Signal& signal);
// Returns when `count` threads have come. The last runs `action` before the others go on.
void meet(Meeting& meeting, int count, const Action& action = {});
// Runs `action` some turns from now, and not before `earliest`. Returns when that will be.
std::uint64_t later(Action action, std::uint64_t earliest = 0);

// A shared address has the block's rank in its top byte.
inline constexpr int kRankShift = 24;
Block& block_of(std::uint32_t address);
char* shared_bytes(std::uint32_t address, std::size_t count);

struct Launch {
  void (*entry)(const void*);
  std::vector<Block::Kilobyte> params;
  unsigned blocks;
  unsigned threads;
  unsigned cluster_blocks;
  unsigned shared_bytes;
};

using Work = std::variant<Launch, Action>;
using Queue = std::deque<Work>;

// Empties the queues, each in order and all side by side. At times, only some of a launch's blocks
// are resident.
void run(const std::vector<Queue*>& queues);

}  // namespace moefuse::emulator
