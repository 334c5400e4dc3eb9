// The CPU back end's threads: OpenMP's, or in a build without it the caller's alone.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

namespace moefuse::cpu {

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

}  // namespace moefuse::cpu
