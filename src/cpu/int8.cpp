// Vectors run across rows of weights, which are transposed in registers as they are read. So
// weights need no repacking, a run is decoded once for all inputs, and no sum crosses lanes. A
// run's products add up exactly as integers, and the runs are added in FP32 from left to right,
// whatever the batch.
// Only this file has a use for AVX-512's VNNI and VBMI.
#define HWY_WANT_AVX3_DL

#include "cpu/int8.h"

#include <algorithm>
#include <cstdlib>
#include <string>
#include <type_traits>
#include <utility>

#include "cpu/backend.h"
#include "cpu/parallel.h"
#include "cpu/simd/targets.h"
#include "math/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/int8.cpp"
#include <hwy/foreach_target.h>
// These must follow foreach_target.h.
#include <hwy/highway.h>

#include "cpu/formats/gguf/i_quants-inl.h"
#include "cpu/formats/gguf/k_quants-inl.h"
#include "cpu/formats/gguf/small_blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {
namespace {

// A tile's eight partial sums hide the latency of the products, and leave registers for the rest.
constexpr int kTileVectors = 2;
constexpr int kTileInputs = 4;
constexpr int kPanelRuns = 128 / kLanes;
// With one input, how far beyond the next rows' start weights are asked for.
constexpr int kLeadBytes = 4096;

// Compared as integers, so that NaN is the largest and reaches the scale.
HWY_INLINE float largest_magnitude(const float* values) {
  IntVector largest = hn::Zero(Ints());
  for (int i = 0; i < kGroupSize; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(Ints(), hn::Abs(hn::LoadU(Floats(), values + i))));
  }
  return math::from_bits(hn::GetLane(hn::MaxOfLanes(Ints(), largest)));
}

[[maybe_unused]] HWY_INLINE void measure_loads(Int8Group& group) {
  for (int i = 0; i < kGroupSize; ++i) group.magnitudes[i] = std::abs(group.codes[i]);
  // Of the two halves of a word, in each half of the group.
  std::array<std::uint16_t, 4> sums{};
#pragma GCC unroll 32
  for (int i = 0; i < kGroupSize; ++i) sums[i / 16 * 2 + i / 2 % 2] += group.magnitudes[i];
  group.loads = {std::max<std::uint16_t>(sums[0] + sums[2], sums[1] + sums[3]),
                 std::ranges::max(sums)};
}

HWY_INLINE void add_up(Int8Group& group) {
  if constexpr (kHasShortPartials) measure_loads(group);
  // Node n has the children 2n + 1 and 2n + 2, and sums for the two halves of a word.
  std::array<std::array<int, 2>, 7> tree;
#pragma GCC unroll 7
  for (int n = 6; n >= 0; --n) {
    for (int half = 0; half < 2; ++half) {
      if (n < 3) {
        tree[n][half] = tree[2 * n + 1][half] + tree[2 * n + 2][half];
      } else {
        const std::int8_t* codes = &group.codes[8 * (n - 3) + 2 * half];
        tree[n][half] = codes[0] + codes[1] + codes[4] + codes[5];
      }
    }
    group.negated_sums[n] = partial_word(-tree[n][0], -tree[n][1]);
    if (n < 3) group.sums[n] = static_cast<float>(tree[n][0] + tree[n][1]);
  }
}

HWY_INLINE void quantise_group(const float* values, Int8Group& group) {
  const float largest = std::max(largest_magnitude(values), math::kSmallestGroupMax);
  const Vector multiplier = hn::Set(Floats(), math::kInt8Max / largest);
  for (int i = 0; i < kGroupSize; i += kLanes) {
    const IntVector codes = hn::NearestInt(hn::Mul(hn::LoadU(Floats(), values + i), multiplier));
    hn::StoreU(hn::DemoteTo(LanesOf<std::int8_t>(), codes), LanesOf<std::int8_t>(),
               &group.codes[i]);
  }
  group.scale = largest * (1.0F / math::kInt8Max);
  add_up(group);
}

template <typename Lanes, int kInputs, int kVectors>
using Tile = std::array<std::array<Lanes, kVectors>, kInputs>;

// What the partial sum that begins at `word` starts from, so that the codes' zero drops out of it.
template <typename Decoded, int kStep>
HWY_INLINE hn::Vec<Partial> first_partial(const Int8Group& input, int word) {
  if constexpr (Decoded::kZero == 0) {
    return hn::Zero(Partial());
  } else {
    const std::uint32_t sums = input.negated_sums[(8 + word) / kStep - 1];
    return hn::ShiftLeft<std::countr_zero(Decoded::kZero)>(
        hn::BitCast(Partial(), hn::Set(Words(), sums)));
  }
}

template <typename Decoded>
HWY_INLINE hn::Vec<Partial> add_word(hn::Vec<Partial> sums, WordVector codes,
                                     const Int8Group& input, int word) {
  const WordVector four = hn::Set(Words(), load_word(&input.codes[4 * word]));
#if HWY_ARCH_X86 && (HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3)
  // One factor must have no sign, and the input's magnitudes are there already.
  if constexpr (Decoded::kIsNegatable) {
    const WordVector magnitudes = hn::Set(Words(), load_word(&input.magnitudes[4 * word]));
    return add_products<false>(sums, magnitudes, with_signs(codes, four));
  }
#endif
  return add_products<Decoded::kIsSigned>(sums, codes, four);
}

// The run's weights times the input's codes.
template <typename Decoded>
HWY_INLINE Vector finish(const Decoded& run, Total total, const Int8Group& input) {
  const auto sum_of = [&](int part) MOEFUSE_LAMBDA {
    return hn::Set(Floats(), input.sums[Decoded::kParts - 1 + part]);
  };
  if constexpr (!Decoded::kHasOffsets) {
    return run.scales.finish(total);
  } else if constexpr (std::is_same_v<Total, IntVector>) {
    // The offsets need not wait for the total, and instructions that wait clog a core's queues.
    Vector offset = hn::Mul(run.offsets[0], sum_of(0));
    if constexpr (Decoded::kParts == 2) offset = hn::MulAdd(run.offsets[1], sum_of(1), offset);
    return run.scales.finish_less(total, offset);
  } else {
    Vector term = run.scales.finish(total);
    for (int part = 0; part < Decoded::kParts; ++part) {
      term = hn::NegMulAdd(run.offsets[part], sum_of(part), term);
    }
    return term;
  }
}

// `codes(v, word)` are those of `runs[v]`, and `sums` has `kVectors` for each input.
template <int kInputs, int kVectors, int kStep, typename Decoded>
HWY_INLINE void add_runs(const Decoded* runs, const auto& codes, const Int8Group* const* inputs,
                         std::int64_t group, Vector* sums) {
  // Short sums are finished one input at a time, which leaves the registers to the totals.
  constexpr int kAtOnce = kStep <= 2 ? kStep : 1;
  Tile<hn::Vec<Partial>, kInputs, kVectors> partials;
  Tile<Total, kInputs, kVectors> totals;
#pragma GCC unroll 32
  for (int n = 0; n < 8 * kInputs; ++n) {
    const int word = n / (kAtOnce * kInputs) * kAtOnce + n % kAtOnce;
    const int i = n / kAtOnce % kInputs;
    const Int8Group& input = inputs[i][group];
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
      const auto partial = in_order(add_word<Decoded>(
          word % kStep == 0 ? first_partial<Decoded, kStep>(input, word) : partials[i][v],
          codes(v, word), input, word));
      partials[i][v] = partial;
      if ((word + 1) % kStep != 0) continue;
      const int part = word * Decoded::kParts / 8;
      totals[i][v] = in_order(word < kStep ? runs[v].scales.start(partial, part)
                                           : runs[v].scales.add(totals[i][v], partial, part));
      if (word < 7) continue;
      Vector& sum = sums[i * kVectors + v];
      sum = in_order(
          hn::MulAdd(finish(runs[v], totals[i][v], input), hn::Set(Floats(), input.scale), sum));
    }
  }
}

template <DType kCode>
constexpr int kBlockBytes = detail::kDTypes[static_cast<int>(kCode)].bytes;
template <DType kCode>
constexpr int kBlockRuns = values_per_element(kCode) / kGroupSize;

template <DType kCode>
HWY_INLINE void decode_runs(ByteRows rows, std::int64_t runs, const auto& use) {
  for (; runs > 0; runs -= kBlockRuns<kCode>, rows.first += kBlockBytes<kCode>) {
    Gguf<kCode>::decode(rows, use);
  }
}

// With one input memory is the limit, and runs are used as they are decoded. `ahead` is the first
// byte to ask for.
template <DType kCode>
HWY_NOINLINE Vector stream_rows(ByteRows rows, std::int64_t runs, const Int8Group* input,
                                const std::uint8_t* ahead) {
  Vector sum = hn::Zero(Floats());
  const auto use = [&](const typename Gguf<kCode>::Decoded& run, const auto& codes) MOEFUSE_LAMBDA {
    constexpr int kRunBytes = kLanes * kBlockBytes<kCode> / kBlockRuns<kCode>;
#pragma GCC unroll 16
    for (int i = 0; i < kRunBytes; i += kLineBytes) __builtin_prefetch(ahead + i);
    ahead += kRunBytes;
    add_runs<1, 1, Gguf<kCode>::Decoded::kStep>(
        &run, [&](int /*vector*/, int word) MOEFUSE_LAMBDA { return codes(word); }, &input, 0,
        &sum);
    ++input;
  };
  decode_runs<kCode>(rows, runs, use);
  return sum;
}

// Asks for the next rows a little at a time, so that memory works while the arithmetic does.
struct Lookahead {
  const std::uint8_t* next;
  std::int64_t step;

  HWY_INLINE void advance() {
    for (std::int64_t i = 0; i < step; i += kLineBytes) __builtin_prefetch(next + i);
    next += step;
  }
  // Hands over the next `steps`.
  HWY_INLINE Lookahead take(std::int64_t steps) {
    return {std::exchange(next, next + steps * step), step};
  }
};

// Decoded runs of adjacent rows.
template <typename Decoded>
struct Panel {
  std::array<std::array<EightWords, kTileVectors>, kPanelRuns> codes;
  std::array<std::array<Decoded, kTileVectors>, kPanelRuns> runs;
};

template <DType kCode>
HWY_NOINLINE void decode_panel(ByteRows rows, std::int64_t runs,
                               Panel<typename Gguf<kCode>::Decoded>& panel, int vector,
                               Lookahead ahead) {
  std::int64_t done = 0;
  const auto keep = [&](const typename Gguf<kCode>::Decoded& run, const auto& codes)
                        MOEFUSE_LAMBDA {
                          ahead.advance();
#pragma GCC unroll 8
                          for (int word = 0; word < 8; ++word)
                            panel.codes[done][vector][word] = codes(word);
                          panel.runs[done++][vector] = run;
                        };
  decode_runs<kCode>(rows, runs, keep);
}

template <int kInputs, typename Decoded>
HWY_NOINLINE void add_panel(const Panel<Decoded>& panel, std::int64_t first_run, std::int64_t runs,
                            const Int8Group* const* all_inputs, Vector* all_sums, Lookahead ahead) {
  std::array<const Int8Group*, kInputs> inputs;
  for (int i = 0; i < kInputs; ++i) inputs[i] = all_inputs[i] + first_run;
  std::array<Vector, kInputs * kTileVectors> sums;
#pragma GCC unroll 8
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = all_sums[i];
  for (std::int64_t run = 0; run < runs; ++run) {
    ahead.advance();
    const auto codes = [&](int v, int word) MOEFUSE_LAMBDA { return panel.codes[run][v][word]; };
    const auto add = [&]<int kStep>() MOEFUSE_LAMBDA {
      add_runs<kInputs, kTileVectors, kStep>(panel.runs[run].data(), codes, inputs.data(), run,
                                             sums.data());
    };
    if constexpr (kInputs == kTileInputs && Decoded::kLongStep > Decoded::kStep) {
      int load = 0;
      for (const Int8Group* input : inputs)
        load = std::max<int>(load, input[run].loads[8 / Decoded::kLongStep - 1]);
      if (load <= Decoded::kLongStepLoad) [[likely]] {
        add.template operator()<Decoded::kLongStep>();
        continue;
      }
    }
    add.template operator()<Decoded::kStep>();
  }
#pragma GCC unroll 8
  for (std::size_t i = 0; i < sums.size(); ++i) all_sums[i] = sums[i];
}

// With more inputs, a panel is decoded once for all of them.
template <typename Decoded>
HWY_NOINLINE void multiply_panels(void (*decode)(ByteRows, std::int64_t, Panel<Decoded>&, int,
                                                 Lookahead),
                                  ByteRows rows, std::int64_t row_bytes, std::int64_t runs,
                                  Int8Inputs inputs, const Rows& out) {
  constexpr std::int64_t kRows = kTileVectors * kLanes;
  const std::int64_t count = std::ssize(inputs);
  const std::int64_t panel_bytes = row_bytes * kPanelRuns / runs;
  const std::int64_t step =
      ceil_div(kRows * row_bytes, runs * (kTileVectors + ceil_div(count, kTileInputs)));
  Panel<Decoded> panel;
  std::array<Vector, kMaxInputs * kTileVectors> sums;
  for (std::int64_t n = 0; n < out.width; n += kRows, rows.first += kRows * rows.stride) {
    std::fill_n(sums.begin(), count * kTileVectors, hn::Zero(Floats()));
    Lookahead ahead = {rows.first + kRows * rows.stride, step};
    for (std::int64_t first = 0; first < runs; first += kPanelRuns) {
      const std::int64_t size = std::min<std::int64_t>(kPanelRuns, runs - first);
      const std::uint8_t* bytes = rows.first + first / kPanelRuns * panel_bytes;
      for (int v = 0; v < kTileVectors; ++v) {
        decode({bytes + v * kLanes * rows.stride, rows.stride}, size, panel, v, ahead.take(size));
      }
      for (std::int64_t i = 0; i < count; i += kTileInputs) {
        with_constant<kTileInputs>(std::min<std::int64_t>(kTileInputs, count - i),
                                   [&]<int kInputs>() {
                                     add_panel<kInputs>(panel, first, size, &inputs[i],
                                                        &sums[i * kTileVectors], ahead.take(size));
                                   });
      }
    }
    for (std::int64_t i = 0; i < count * kTileVectors; ++i) {
      hn::StoreU(sums[i], Floats(), &out[i / kTileVectors][n + i % kTileVectors * kLanes]);
    }
  }
}

template <DType kCode>
void multiply_as(const Weights& weights, std::int64_t first_row, Int8Inputs inputs,
                 const Rows& out) {
  const std::int64_t runs = weights.columns / kGroupSize;
  const std::int64_t stride = weights.stride * kBlockBytes<kCode>;
  const auto* first = static_cast<const std::uint8_t*>(weights.data) + first_row * stride;
  if (inputs.size() > 1) {
    return multiply_panels(decode_panel<kCode>, {first, stride},
                           runs / kBlockRuns<kCode> * kBlockBytes<kCode>, runs, inputs, out);
  }
  for (std::int64_t n = 0; n < out.width; n += kLanes, first += kLanes * stride) {
    hn::StoreU(
        stream_rows<kCode>({first, stride}, runs, inputs[0], first + kLanes * stride + kLeadBytes),
        Floats(), &out[0][n]);
  }
}

}  // namespace

void quantise_on_target(std::span<const float> values, Int8Group* groups) {
  for (std::size_t i = 0; i < values.size(); i += kGroupSize) quantise_group(&values[i], *groups++);
}

void set_sums_on_target(Int8Group& group) { add_up(group); }

void multiply_int8_on_target(const Weights& weights, std::int64_t first_row, Int8Inputs inputs,
                             const Rows& out) {
  with_code<Scales::kInBlocks>(
      weights.dtype, [&]<DType kCode>() { multiply_as<kCode>(weights, first_row, inputs, out); });
}

const char* target_name() {
  if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL) return "AVX-512 with VNNI";
  return HWY_TARGET == HWY_AVX3 ? "AVX-512" : hwy::TargetName(HWY_TARGET);
}

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moefuse::cpu {

HWY_EXPORT(quantise_on_target);
HWY_EXPORT(set_sums_on_target);
HWY_EXPORT(multiply_int8_on_target);
HWY_EXPORT(target_name);

void quantise(std::span<const float> values, Int8Group* groups) {
  HWY_DYNAMIC_DISPATCH(quantise_on_target)(values, groups);
}

void set_sums(Int8Group& group) { HWY_DYNAMIC_DISPATCH(set_sums_on_target)(group); }

void multiply_int8(const Weights& weights, std::int64_t first_row, Int8Inputs inputs,
                   const Rows& out) {
  HWY_DYNAMIC_DISPATCH(multiply_int8_on_target)(weights, first_row, inputs, out);
}

std::string instruction_set() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace moefuse::cpu
#endif
