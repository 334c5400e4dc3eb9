#include "cuda/emulator/machine.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <list>
#include <random>

// swapcontext makes a system call, and a launch switches millions of times.
extern "C" void moefuse_switch_stacks(void** from, void* to);
asm(R"(
  .text
  moefuse_switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");

namespace moefuse::emulator {
namespace {

constexpr std::size_t kStackWords = 32768 + 24;
constexpr int kSavedRegisters = 6;
// Shared addresses start here, as they do on a GPU.
constexpr std::uint32_t kSharedBase = 1024;
constexpr int kLongestDelay = 6;

using Stack = std::array<void*, kStackWords>;

struct Coroutine {
  Thread thread;
  std::unique_ptr<Stack> stack;
  void* stack_pointer = nullptr;
  const Signal* awaited = nullptr;
  Signal seen = 0;
  bool finished = false;
};

struct Cluster {
  std::vector<Block> blocks;
  std::vector<Coroutine> coroutines;
};

struct Machine {
  Coroutine* current = nullptr;
  void* scheduler_stack = nullptr;
  std::uint64_t turn = 0;
  std::multimap<std::uint64_t, Action> in_flight;
  std::vector<std::unique_ptr<Stack>> spare_stacks;
  std::minstd_rand random{1};
};

Machine machine;

void thread_main() {
  self().block->launch->entry(self().block->launch->params.data());
  machine.current->finished = true;
  --self().block->running;
  yield();
}

void start(Coroutine& coroutine) {
  if (machine.spare_stacks.empty()) {
    machine.spare_stacks.push_back(std::make_unique_for_overwrite<Stack>());
  }
  coroutine.stack = std::move(machine.spare_stacks.back());
  machine.spare_stacks.pop_back();
  // Aligned as if `thread_main` had been called.
  void** const return_address = &(*coroutine.stack)[kStackWords - 2];
  *return_address = std::bit_cast<void*>(&thread_main);
  coroutine.stack_pointer = return_address - kSavedRegisters;
}

void start(Cluster& cluster, const Launch& launch, unsigned first_block) {
  cluster.blocks.resize(launch.cluster_blocks);
  cluster.coroutines.resize(launch.cluster_blocks * launch.threads);
  for (unsigned rank = 0; rank < launch.cluster_blocks; ++rank) {
    Block& block = cluster.blocks[rank];
    block.shared.resize(launch.shared_bytes / sizeof(Block::Kilobyte));
    // NaN in every format, so that a value which was never written shows.
    for (Block::Kilobyte& kilobyte : block.shared) kilobyte.bytes.fill(-1);
    block.warps.resize(launch.threads / kLanes);
    block.launch = &launch;
    block.rank = rank;
    block.threads = block.running = static_cast<int>(launch.threads);
    for (Block& member : cluster.blocks) block.cluster.push_back(&member);
    for (unsigned index = 0; index < launch.threads; ++index) {
      Coroutine& coroutine = cluster.coroutines[rank * launch.threads + index];
      coroutine.thread.block = &block;
      coroutine.thread.position = {{index},
                                   {first_block + rank},
                                   {launch.blocks},
                                   reinterpret_cast<char*>(block.shared.data())};
      start(coroutine);
    }
  }
}

bool can_run(const Coroutine& coroutine) {
  return !coroutine.finished &&
         (coroutine.awaited == nullptr || *coroutine.awaited != coroutine.seen);
}

// Each warp gets a random number of rounds, so that roles run ahead of each other. Returns whether
// any thread could run.
bool take_turn(Cluster& cluster) {
  bool any = false;
  for (auto warp = cluster.coroutines.begin(); warp != cluster.coroutines.end(); warp += kLanes) {
    for (int rounds = static_cast<int>(machine.random() % 8);; --rounds) {
      if (std::none_of(warp, warp + kLanes, can_run)) break;
      any = true;
      if (rounds == 0) break;
      const int flip = machine.random() % 2 == 0 ? 0 : kLanes - 1;
      for (int lane = 0; lane < kLanes; ++lane) {
        machine.current = &warp[lane ^ flip];
        if (!can_run(*machine.current)) continue;
        machine.current->awaited = nullptr;
        moefuse_switch_stacks(&machine.scheduler_stack, machine.current->stack_pointer);
      }
    }
  }
  machine.current = nullptr;
  return any;
}

bool retire(Cluster& cluster) {
  if (!std::ranges::all_of(cluster.coroutines, &Coroutine::finished)) return false;
  for (Coroutine& coroutine : cluster.coroutines) {
    machine.spare_stacks.push_back(std::move(coroutine.stack));
  }
  return true;
}

// The work at the head of one queue.
class Head {
 public:
  explicit Head(Queue& queue) : queue_(&queue) {}

  bool is_done() const { return queue_->empty(); }

  // Returns whether anything could run.
  bool take_turn() {
    if (const Action* action = std::get_if<Action>(&queue_->front())) {
      (*action)();
      queue_->pop_front();
      return true;
    }
    const Launch& launch = std::get<Launch>(queue_->front());
    // Now and then, as if another stream held most of the card.
    if (started_ == 0) room_ = machine.random() % 4 == 0 ? 2 : kMultiprocessors;
    while (started_ < launch.blocks && resident_.size() * launch.cluster_blocks < room_) {
      start(resident_.emplace_back(), launch, started_);
      started_ += launch.cluster_blocks;
    }
    bool any = false;
    for (Cluster& cluster : resident_) any |= emulator::take_turn(cluster);
    resident_.remove_if(retire);
    if (started_ == launch.blocks && resident_.empty()) {
      queue_->pop_front();
      started_ = 0;
    }
    return any;
  }

 private:
  Queue* queue_;
  unsigned started_ = 0;
  unsigned room_ = 0;
  std::list<Cluster> resident_;
};

}  // namespace

void fault(std::string_view what) {
  if (machine.current != nullptr) {
    fmt::print(stderr, "block {}, thread {}: ", position().block.x, position().thread.x);
  }
  fmt::print(stderr, "emulated GPU: {}\n", what);
  std::abort();
}

Thread& self() { return machine.current->thread; }
const Position& position() { return self().position; }

void yield() { moefuse_switch_stacks(&machine.current->stack_pointer, machine.scheduler_stack); }

void sleep_until_changed(const Signal& signal) {
  machine.current->awaited = &signal;
  machine.current->seen = signal;
  yield();
}

void meet(Meeting& meeting, int count, const Action& action) {
  if (++meeting.arrived < count) return sleep_until_changed(meeting.completed);
  if (action) action();
  meeting.arrived = 0;
  ++meeting.completed;
}

std::uint64_t later(Action action, std::uint64_t earliest) {
  const std::uint64_t due = std::max(earliest, machine.turn + machine.random() % kLongestDelay);
  machine.in_flight.emplace(due, std::move(action));
  return due;
}

unsigned shared_address(const void* pointer) {
  const auto offset = static_cast<const char*>(pointer) - position().shared_memory;
  if (offset < 0 || offset >= self().block->launch->shared_bytes) fault("not a shared pointer");
  return (self().block->rank << kRankShift) + kSharedBase + offset;
}

Block& block_of(std::uint32_t address) {
  Block& block = *self().block->cluster.at(address >> kRankShift);
  if (block.running == 0) fault("an access to a block that has exited");
  return block;
}

char* shared_bytes(std::uint32_t address, std::size_t count) {
  const std::size_t offset = address % (1U << kRankShift) - kSharedBase;
  if (offset + count > self().block->launch->shared_bytes) fault("a shared address out of range");
  return reinterpret_cast<char*>(block_of(address).shared.data()) + offset;
}

void run(const std::vector<Queue*>& queues) {
  std::list<Head> heads;
  for (Queue* queue : queues) heads.emplace_back(*queue);
  for (; heads.remove_if(std::mem_fn(&Head::is_done)), !heads.empty(); ++machine.turn) {
    bool is_alive = !machine.in_flight.empty();
    for (Head& head : heads) is_alive |= head.take_turn();
    if (!is_alive) fault("deadlock");
    while (!machine.in_flight.empty() && machine.in_flight.begin()->first <= machine.turn) {
      machine.in_flight.extract(machine.in_flight.begin()).mapped()();
    }
  }
  if (!machine.in_flight.empty()) fault("a kernel ended with copies in flight");
}

}  // namespace moefuse::emulator
