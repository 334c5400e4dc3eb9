#include <algorithm>
#include <cstddef>

#include "cli/limits.h"
#include "cli/stopwatch.h"
#include "moefuse/tensor.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cli/cpu_limits.cpp"
#include <hwy/foreach_target.h>
// The header above must come first.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace moefuse::cli::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Reads four streams side by side, as one alone does not keep a core's prefetchers busy.
float add_up(const float* values, std::size_t count) {
  const hn::ScalableTag<float> d;
  const std::size_t quarter = count / 4;
  auto sum = hn::Zero(d);
  for (const float* at = values; at < values + quarter; at += hn::Lanes(d)) {
    const auto low = hn::Add(hn::LoadU(d, at), hn::LoadU(d, at + quarter));
    const auto high = hn::Add(hn::LoadU(d, at + 2 * quarter), hn::LoadU(d, at + 3 * quarter));
    sum = hn::Add(sum, hn::Add(low, high));
  }
  return hn::GetLane(hn::SumOfLanes(d, sum));
}

// Twelve independent chains cover the latency of two FMA units. Returns the FLOPs done.
double multiply_add(int steps, float factor, float* result) {
  constexpr int kChains = 12;
  const hn::ScalableTag<float> d;
  const auto scale = hn::Set(d, factor);
  const auto chains = [&](auto... sums) HWY_ATTR {
    static_assert(sizeof...(sums) == kChains);
    for (int step = 0; step < steps; ++step) ((sums = hn::MulAdd(sums, scale, scale)), ...);
    *result = (hn::GetLane(hn::SumOfLanes(d, sums)) + ...);
  };
  chains(hn::Iota(d, 2), hn::Iota(d, 3), hn::Iota(d, 4), hn::Iota(d, 5), hn::Iota(d, 6),
         hn::Iota(d, 7), hn::Iota(d, 8), hn::Iota(d, 9), hn::Iota(d, 10), hn::Iota(d, 11),
         hn::Iota(d, 12), hn::Iota(d, 13));
  return 2.0 * kChains * steps * static_cast<double>(hn::Lanes(d));
}

}  // namespace moefuse::cli::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moefuse::cli {

HWY_EXPORT(add_up);
HWY_EXPORT(multiply_add);

namespace {

// `work` returns how much it did. Other processes can only slow a trial, so the best one counts.
template <typename Work>
double best_rate(const Work& work) {
  constexpr int kTrials = 7;
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    double amount = 0;
    const double seconds = seconds_of([&] { amount = work(); });
    best = std::max(best, amount / seconds);
  }
  return best;
}

double read_bandwidth() {
  // 512 MiB, which is past the last-level cache.
  constexpr std::int64_t kChunks = 512;
  constexpr std::int64_t kChunkValues = 1 << 18;
  const Tensor buffer = Tensor::empty(DType::kF32, {kChunks, kChunkValues});
  auto* const values = static_cast<float*>(buffer.data);
#pragma omp parallel for schedule(static)
  for (std::int64_t chunk = 0; chunk < kChunks; ++chunk) {
    std::fill_n(values + chunk * kChunkValues, kChunkValues, 1.0F);
  }
  return best_rate([&] {
    double ones = 0;
#pragma omp parallel for schedule(static) reduction(+ : ones)
    for (std::int64_t chunk = 0; chunk < kChunks; ++chunk) {
      ones += HWY_DYNAMIC_DISPATCH(add_up)(values + chunk * kChunkValues, kChunkValues);
    }
    return ones * sizeof(float);
  });
}

double multiply_add_rate() {
  return best_rate([] {
    double flops = 0;
#pragma omp parallel reduction(+ : flops)
    {
      float result = 0;
      flops += HWY_DYNAMIC_DISPATCH(multiply_add)(1 << 22, 0.5F, &result);
    }
    return flops;
  });
}

}  // namespace

Limits measure_cpu_limits() {
  return {.bytes_per_second = read_bandwidth(),
          .flops_per_second = multiply_add_rate(),
          .source = "measured just now"};
}

}  // namespace moefuse::cli
#endif
