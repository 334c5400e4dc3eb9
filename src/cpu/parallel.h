#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/threads.h"

namespace moefuse::cpu {

// Threads take `grain` indices at a time as they come free, which evens out unequal tasks and
// unequal cores. `body` must not throw, and so must not allocate.
template <typename Body>
void parallel_for(std::int64_t count, [[maybe_unused]] std::int64_t grain, const Body& body) {
  with_team([&] {
#pragma omp parallel for schedule(dynamic, grain) if (count > grain)
    for (std::int64_t index = 0; index < count; ++index) body(index);
  });
}

// For tasks that each go on in memory where the one before ended. A thread works through its own
// stretch of them, so that what it has prefetched is what it needs next, and then helps with the
// others' stretches.
template <typename Body>
void parallel_sweep(std::int64_t count, const Body& body) {
  constexpr int kMaxStretches = 128;
  struct alignas(64) Stretch {
    std::int64_t next;
    std::int64_t end;
  };
  std::array<Stretch, kMaxStretches> stretches;
  const int size = std::min(thread_count(), kMaxStretches);
  for (int i = 0; i < size; ++i) stretches[i] = {count * i / size, count * (i + 1) / size};
  with_team([&] {
#pragma omp parallel if (count > 1)
    for (int visited = 0; visited < size; ++visited) {
      Stretch& stretch = stretches[(thread_index() + visited) % size];
      while (true) {
        std::int64_t index = 0;
#pragma omp atomic capture
        index = stretch.next++;
        if (index >= stretch.end) break;
        body(index);
      }
    }
  });
}

// For loops that do one pass over each token's row.
inline constexpr std::int64_t kTokenGrain = 8;

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

}  // namespace moefuse::cpu
