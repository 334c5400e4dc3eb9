// The library's threads: OpenMP's, or in a build without it the caller's alone.
#pragma once

#include <functional>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace moefuse {

#ifdef _OPENMP
inline constexpr bool kHasThreads = true;
inline int thread_count() { return omp_get_max_threads(); }
inline int thread_index() { return omp_get_thread_num(); }
inline void set_thread_count(int threads) { omp_set_num_threads(threads); }
#else
inline constexpr bool kHasThreads = false;
inline int thread_count() { return 1; }
inline int thread_index() { return 0; }
inline void set_thread_count(int /*threads*/) {}
#endif

// GNU OpenMP keeps a team for each thread that has led a parallel region. `fork` copies one thread
// and none of its team, so that thread would wait for ever in its next region.
bool may_have_lost_team();
// Runs `region` on another thread, which has a team of its own and the caller's thread count.
void run_on_stand_in(const std::function<void()>& region);

// Every parallel region of the library is entered through this.
template <typename Region>
void with_team(const Region& region) {
  if (thread_count() > 1 && may_have_lost_team()) return run_on_stand_in(std::cref(region));
  region();
}

}  // namespace moefuse
