// A SIMD group as 32 fibers. Each runs alone until it must wait, so with the lanes in one order or
// the other, a missing barrier reads what is not yet written.
#include "lanes.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

namespace {

constexpr unsigned kLanes = 32;
constexpr std::size_t kStackBytes = 1 << 16;

enum class Wait : unsigned char { kNone, kExchange, kBarrier };

struct Lane {
  ucontext_t context;
  std::vector<char> stack = std::vector<char>(kStackBytes);
  unsigned x;
  Wait wait;
};

// One dispatch runs at a time.
struct {
  EmulatedThread body;
  void* const* buffers;
  unsigned y;
  ucontext_t scheduler;
  std::array<Lane, kLanes> lanes;
  unsigned running;
  std::array<unsigned, kLanes> offered;
  std::array<unsigned, kLanes> gathered;
} state;

void run_lane() {
  Lane& lane = state.lanes[state.running];
  state.body(state.buffers, lane.x, state.y);
  lane.wait = Wait::kNone;
}

void wait_for(Wait wait) {
  Lane& lane = state.lanes[state.running];
  lane.wait = wait;
  swapcontext(&lane.context, &state.scheduler);
}

const char* run_simd_group(unsigned first, unsigned count, bool is_whole_group, bool reversed) {
  for (unsigned i = 0; i < count; ++i) {
    Lane& lane = state.lanes[i];
    lane.x = first + (reversed ? count - 1 - i : i);
    getcontext(&lane.context);
    lane.context.uc_stack.ss_sp = lane.stack.data();
    lane.context.uc_stack.ss_size = kStackBytes;
    lane.context.uc_link = &state.scheduler;
    makecontext(&lane.context, run_lane, 0);
  }
  while (true) {
    for (state.running = 0; state.running < count; ++state.running) {
      swapcontext(&state.scheduler, &state.lanes[state.running].context);
      if (state.lanes[state.running].wait != state.lanes[0].wait) return "the lanes diverged";
    }
    if (state.lanes[0].wait == Wait::kNone) return nullptr;
    if (!is_whole_group) return "lanes that work together need a threadgroup of exactly 32";
    state.gathered = state.offered;
  }
}

}  // namespace

const char* emulator_dispatch(EmulatedThread body, void* const* buffers, unsigned width,
                              unsigned height, unsigned group_width, bool reversed) {
  if (width == 0 || height == 0 || group_width == 0) return "the grid is empty";
  state.body = body;
  state.buffers = buffers;
  for (unsigned row = 0; row < height; ++row) {
    state.y = reversed ? height - 1 - row : row;
    for (unsigned first = 0; first < width; first += kLanes) {
      const unsigned count = std::min(kLanes, width - first);
      const bool is_whole_group = count == kLanes && group_width == kLanes;
      if (const char* fault = run_simd_group(first, count, is_whole_group, reversed)) return fault;
    }
  }
  return nullptr;
}

const unsigned* emulator_exchange(unsigned value) {
  state.offered[state.running] = value;
  wait_for(Wait::kExchange);
  return state.gathered.data();
}

void emulator_barrier() { wait_for(Wait::kBarrier); }

float emulator_exp(float x) { return std::exp(x); }
float emulator_sqrt(float x) { return std::sqrt(x); }
