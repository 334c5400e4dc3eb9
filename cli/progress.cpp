#include "cli/progress.h"

#include <fmt/core.h>
#include <unistd.h>

#include <chrono>
#include <utility>

namespace moefuse::cli {
namespace {

void tick_until(std::future<void> done, const std::string& activity) {
  std::string line;
  int seconds = 0;
  do {
    line = fmt::format("{}: {} s", activity, seconds++);
    fmt::print(stderr, "\r{}", line);
  } while (done.wait_for(std::chrono::seconds(1)) == std::future_status::timeout);
  fmt::print(stderr, "\r{:{}}\r", "", line.size());
}

}  // namespace

Progress::Progress(std::string activity) {
  if (isatty(STDERR_FILENO) == 0) return;
  ticker_ = std::async(std::launch::async, tick_until, done_.get_future(), std::move(activity));
}

// The ticker's own destructor then waits for it.
Progress::~Progress() { done_.set_value(); }

}  // namespace moefuse::cli
