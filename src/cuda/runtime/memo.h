#pragma once

#include <atomic>
#include <list>
#include <mutex>

namespace moefuse::cuda {

// A few values, each made on first use and then at a fixed address. Safe between threads. Finding
// one takes no lock, so it never waits for another to be made.
template <typename Key, typename Value>
class Memo {
 public:
  template <typename Make>
  const Value& get(const Key& key, Make make) {
    if (const Value* known = find(key)) return *known;
    const std::scoped_lock lock(mutex_);
    if (const Value* known = find(key)) return *known;
    entries_.push_back({make(), newest_, key});
    newest_ = &entries_.back();
    return entries_.back().value;
  }

  template <typename Visit>
  void for_each(Visit visit) const {
    for (const Entry* entry = newest_; entry != nullptr; entry = entry->older) visit(entry->value);
  }

 private:
  struct Entry {
    Value value;
    const Entry* older;
    Key key;
  };

  const Value* find(const Key& key) const {
    for (const Entry* entry = newest_; entry != nullptr; entry = entry->older) {
      if (entry->key == key) return &entry->value;
    }
    return nullptr;
  }

  std::mutex mutex_;
  std::list<Entry> entries_;
  std::atomic<const Entry*> newest_ = nullptr;
};

}  // namespace moefuse::cuda
