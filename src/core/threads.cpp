#include "core/threads.h"

#include <pthread.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

#include <condition_variable>
#include <fstream>
#include <mutex>
#include <sstream>
#include <string>
#include <thread>

namespace moefuse {
namespace {

// It is never destroyed, since its thread waits for work until the process ends.
class StandIn {
 public:
  StandIn() {
    std::thread([this] { serve(); }).detach();
  }

  void run(const std::function<void()>& region) {
    std::unique_lock lock(mutex_);
    region_ = &region;
    threads_ = thread_count();
    changed_.notify_one();
    changed_.wait(lock, [this] { return region_ == nullptr; });
  }

 private:
  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return region_ != nullptr; });
      set_thread_count(threads_);
      (*region_)();
      region_ = nullptr;
      changed_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void()>* region_ = nullptr;
  int threads_ = 1;
};

// A child may be the first to load this library, after its parent has run PyTorch's regions.
bool was_forked_before_loading() {
  constexpr unsigned kForkedWithoutExec = 0x40;  // Linux's PF_FORKNOEXEC.
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  // The flags are the seventh field after the program's name, which may hold any character.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < 6; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

// For the thread that `fork` copied, which alone uses it.
StandIn* stand_in = nullptr;
bool is_forked = was_forked_before_loading();

[[maybe_unused]] const int kWatchingForks = pthread_atfork(nullptr, nullptr, [] {
  is_forked = true;
  stand_in = nullptr;
});

}  // namespace

bool may_have_lost_team() {
#ifdef __linux__
  // The thread that was copied is the child's first.
  return is_forked && syscall(SYS_gettid) == getpid();
#else
  return false;
#endif
}

void run_on_stand_in(const std::function<void()>& region) {
  if (stand_in == nullptr) stand_in = new StandIn;
  stand_in->run(region);
}

}  // namespace moefuse
