#pragma once

#include <future>
#include <string>

namespace moefuse::cli {

// While it lives, a terminal on standard error shows what is being done and for how long. Print
// nothing meanwhile: it takes the line.
class Progress {
 public:
  explicit Progress(std::string activity);
  ~Progress();

 private:
  std::promise<void> done_;
  std::future<void> ticker_;
};

template <typename Work>
auto with_progress(std::string activity, const Work& work) {
  const Progress progress(std::move(activity));
  return work();
}

}  // namespace moefuse::cli
