#pragma once

#include <cstdint>

namespace moefuse::cpu {

// Threads take `grain` indices at a time as they come free, which evens out unequal tasks and
// unequal cores. `body` must not throw, and so must not allocate.
template <typename Body>
void parallel_for(std::int64_t count, std::int64_t grain, const Body& body) {
#pragma omp parallel for schedule(dynamic, grain) if (count > grain)
  for (std::int64_t index = 0; index < count; ++index) body(index);
}

// For loops that do one pass over each token's row.
inline constexpr std::int64_t kTokenGrain = 8;

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

}  // namespace moefuse::cpu
