#pragma once

#include <list>
#include <mutex>
#include <utility>

namespace moefuse::cuda {

// A few values, each made on first use and then at a fixed address. Safe between threads.
template <typename Key, typename Value>
class Memo {
 public:
  template <typename Make>
  const Value& get(const Key& key, Make make) {
    const std::scoped_lock lock(mutex_);
    for (const auto& [known, value] : entries_) {
      if (known == key) return value;
    }
    return entries_.emplace_back(key, make()).second;
  }

 private:
  std::mutex mutex_;
  std::list<std::pair<Key, Value>> entries_;
};

}  // namespace moefuse::cuda
