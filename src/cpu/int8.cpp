// Vectors run across rows of weights, which are transposed in registers as they are read. So
// weights need no repacking, a run is decoded once for all inputs, and no sum crosses lanes. A
// run's products add up exactly as integers, and the runs are added in FP32 from left to right,
// whatever the batch.
#include "cpu/int8.h"

#include <algorithm>

#include "cpu/parallel.h"
#include "cpu/simd/targets.h"
#include "math/quantize.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/int8.cpp"
#include <hwy/foreach_target.h>
// These must follow foreach_target.h.
#include <hwy/highway.h>

#include "cpu/formats/gguf-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {
namespace {

constexpr int kLineBytes = 64;
// A tile's eight partial sums hide the latency of the products, and leave registers for the rest.
constexpr int kTileVectors = 2;
constexpr int kTileInputs = 4;
// The widest block.
constexpr int kPanelColumns = 256;
constexpr int kMostStreamedInputs = 4;

// Compared as integers, so that NaN is the largest and reaches the scale.
HWY_INLINE float largest_magnitude(const float* values) {
  IntVector largest = hn::Zero(Ints());
  for (int i = 0; i < kGroupSize; i += kLanes) {
    largest = hn::Max(largest, hn::BitCast(Ints(), hn::Abs(hn::LoadU(Floats(), values + i))));
  }
  return math::from_bits(hn::GetLane(hn::MaxOfLanes(Ints(), largest)));
}

HWY_INLINE void quantise_group(const float* values, Int8Group& group) {
  const float largest = std::max(largest_magnitude(values), math::kSmallestGroupMax);
  const Vector multiplier = hn::Set(Floats(), math::kInt8Max / largest);
  for (int half = 0; half < 2; ++half) {
    IntVector sums = hn::Zero(Ints());
    for (int i = half * kGroupSize / 2; i < (half + 1) * kGroupSize / 2; i += kLanes) {
      const IntVector codes = hn::NearestInt(hn::Mul(hn::LoadU(Floats(), values + i), multiplier));
      hn::StoreU(hn::DemoteTo(LanesOf<std::int8_t>(), codes), LanesOf<std::int8_t>(),
                 &group.codes[i]);
      sums = hn::Add(sums, codes);
    }
    group.half_sums[half] = static_cast<float>(hn::GetLane(hn::SumOfLanes(Ints(), sums)));
  }
  group.sum = group.half_sums[0] + group.half_sums[1];
  group.scale = largest * (1.0F / math::kInt8Max);
}

template <typename Lanes, int kInputs, int kVectors>
using Tile = std::array<std::array<Lanes, kVectors>, kInputs>;

// The exact sum of codes times inputs, for runs that start at `first` in the inputs' groups.
template <int kInputs, int kVectors, typename Decoded>
HWY_INLINE Tile<IntVector, kInputs, kVectors> dot(const Decoded* runs, const Int8Group* inputs,
                                                  int first) {
  constexpr int kWords = Decoded::kColumns / 4;
  constexpr int kStep = std::min(kWords, words_in_partial(Decoded::kLargestCode));
  Tile<hn::Vec<Partial>, kInputs, kVectors> partials;
  Tile<IntVector, kInputs, kVectors> totals;
#pragma GCC unroll 8
  for (int word = 0; word < kWords; ++word) {
#pragma GCC unroll 4
    for (int i = 0; i < kInputs; ++i) {
      const WordVector four = hn::Set(Words(), load_word(&inputs[i].codes[first + 4 * word]));
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) {
        auto& partial = partials[i][v];
        partial = add_products<Decoded::kLargestCode>(
            word % kStep == 0 ? hn::Zero(Partial()) : partial, runs[v].codes[word], four);
        keep_in_order(partial);
        if ((word + 1) % kStep != 0 && word + 1 != kWords) continue;
        totals[i][v] = word < kStep ? widen(partial) : hn::Add(totals[i][v], widen(partial));
        if constexpr (kStep == 1) keep_in_order(totals[i][v]);
      }
    }
  }
  return totals;
}

// `sums` has `kVectors` for each input.
template <int kInputs, int kVectors, typename Decoded>
HWY_INLINE void add_runs(const Decoded* runs, const Int8Group* inputs, std::int64_t column,
                         Vector* sums) {
  const int first = Decoded::kColumns == kGroupSize ? 0 : static_cast<int>(column % kGroupSize);
  const auto products = dot<kInputs, kVectors>(runs, inputs, first);
#pragma GCC unroll 4
  for (int i = 0; i < kInputs; ++i) {
    const Int8Group& input = inputs[i];
    const Vector scale = hn::Set(Floats(), input.scale);
    const Vector sum = hn::Set(Floats(), Decoded::kColumns == kGroupSize
                                             ? input.sum
                                             : input.half_sums[first / Decoded::kColumns]);
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
      Vector term = hn::Mul(hn::ConvertTo(Floats(), products[i][v]), runs[v].scale);
      if constexpr (Decoded::kLargestCode != kSignedCodes) {
        term = hn::NegMulAdd(runs[v].offset, sum, term);
      }
      sums[i * kVectors + v] = hn::MulAdd(term, scale, sums[i * kVectors + v]);
    }
  }
}

// With few inputs memory is the limit, and runs are used as they are decoded. The lanes' rows are
// `spacing` apart, so that each lane reads one long stream, which the hardware prefetches.
template <typename Format, int kInputs>
HWY_NOINLINE void stream_rows(ByteRows rows, std::int64_t blocks, const Int8Group* groups,
                              const Rows& out, std::int64_t n, std::int64_t spacing) {
  std::array<Vector, kInputs> sums;
  sums.fill(hn::Zero(Floats()));
  const auto use = [&](const typename Format::Decoded& run, int column)
      __attribute__((always_inline)) {
    add_runs<kInputs, 1>(&run, groups + column / kGroupSize * kInputs, column, sums.data());
  };
  for (std::int64_t block = 0; block < blocks; ++block) {
    Format::decode(rows, use);
    rows.first += Format::kBytes;
    groups += Format::kColumns / kGroupSize * kInputs;
  }
#pragma GCC unroll 4
  for (int i = 0; i < kInputs; ++i) {
    std::array<float, kLanes> lanes;
    hn::StoreU(sums[i], Floats(), lanes.data());
    for (int lane = 0; lane < kLanes; ++lane) out[i][n + lane * spacing] = lanes[lane];
  }
}

template <typename Decoded>
HWY_NOINLINE void add_to_all(const Decoded* runs, Int8Batch inputs, std::int64_t column,
                             Vector* sums) {
  const Int8Group* groups = inputs.at_column(column);
  std::int64_t i = 0;
  for (; i + kTileInputs <= inputs.rows; i += kTileInputs) {
    // Hides that the runs stay the same, or GCC holds them in registers and spills the sums.
    asm volatile("" : "+r"(runs));
    add_runs<kTileInputs, kTileVectors>(runs, groups + i, column, sums + i * kTileVectors);
  }
  asm volatile("" : "+r"(runs));
  with_constant<kTileInputs - 1>(
      inputs.rows - i, [&]<int kInputs>() __attribute__((always_inline)) {
        add_runs<kInputs, kTileVectors>(runs, groups + i, column, sums + i * kTileVectors);
      });
}

// Assigning the whole would go through the stack and a string instruction.
template <typename Decoded>
HWY_INLINE void copy_run(const Decoded& from, Decoded& to) {
#pragma GCC unroll 8
  for (std::size_t i = 0; i < from.codes.size(); ++i) to.codes[i] = from.codes[i];
  to.scale = from.scale;
  to.offset = from.offset;
}

// With many inputs arithmetic is the limit, and a panel of adjacent rows is decoded once for all.
template <typename Format>
HWY_NOINLINE void multiply_rows(ByteRows rows, std::int64_t width, Int8Batch inputs,
                                const Rows& out, std::int64_t n) {
  using Decoded = typename Format::Decoded;
  constexpr int kRunBytes =
      kTileVectors * kLanes * Format::kBytes * Decoded::kColumns / Format::kColumns;
  std::array<std::array<Decoded, kTileVectors>, kPanelColumns / Decoded::kColumns> panel;
  std::array<Vector, kMaxInputs * kTileVectors> sums;
  std::fill_n(sums.begin(), inputs.rows * kTileVectors, hn::Zero(Floats()));
  // Each run asks for its share of the next rows, so that memory works while the tiles do.
  const std::uint8_t* ahead = rows.first + kTileVectors * kLanes * rows.stride;
  for (std::int64_t first = 0; first < width; first += kPanelColumns) {
    const int columns = static_cast<int>(std::min<std::int64_t>(kPanelColumns, width - first));
    for (int done = 0; done < columns; done += Format::kColumns, rows.first += Format::kBytes) {
      for (int v = 0; v < kTileVectors; ++v) {
        const auto keep = [&](const Decoded& run, int column) __attribute__((always_inline)) {
          copy_run(run, panel[(done + column) / Decoded::kColumns][v]);
        };
        Format::decode({rows.first + v * kLanes * rows.stride, rows.stride}, keep);
      }
    }
    for (int run = 0; run < columns / Decoded::kColumns; ++run, ahead += kRunBytes) {
      for (int i = 0; i < kRunBytes; i += kLineBytes) __builtin_prefetch(ahead + i, 0, 2);
      add_to_all(panel[run].data(), inputs, first + run * Decoded::kColumns, sums.data());
    }
  }
  for (std::int64_t i = 0; i < inputs.rows; ++i) {
    for (int v = 0; v < kTileVectors; ++v) {
      hn::StoreU(sums[i * kTileVectors + v], Floats(), &out[i][n + v * kLanes]);
    }
  }
}

template <typename Format>
void multiply_as(const Weights& weights, std::int64_t first_row, const Int8Batch& inputs,
                 const Rows& out) {
  const std::int64_t blocks = weights.columns / Format::kColumns;
  const std::int64_t stride = weights.stride * Format::kBytes;
  const auto* first = static_cast<const std::uint8_t*>(weights.data) + first_row * stride;
  if (inputs.rows > kMostStreamedInputs) {
    for (std::int64_t n = 0; n < out.width; n += kTileVectors * kLanes) {
      multiply_rows<Format>({first + n * stride, stride}, weights.columns, inputs, out, n);
    }
    return;
  }
  with_constant<kMostStreamedInputs>(inputs.rows, [&]<int kInputs>() {
    const std::int64_t spacing = out.width / kLanes;
    for (std::int64_t n = 0; n < spacing; ++n) {
      stream_rows<Format, kInputs>({first + n * stride, spacing * stride}, blocks, inputs.groups,
                                   out, n, spacing);
    }
  });
}

}  // namespace

void quantise_on_target(std::span<const float> values, const Int8Batch& batch, std::int64_t row,
                        std::int64_t first_column) {
  for (std::int64_t i = 0; i < std::ssize(values); i += kGroupSize) {
    quantise_group(&values[i], batch.at_column(first_column + i)[row]);
  }
}

void multiply_int8_on_target(const Weights& weights, std::int64_t first_row,
                             const Int8Batch& inputs, const Rows& out) {
  with_code<Scales::kInBlocks>(weights.dtype, [&]<DType kCode>() {
    multiply_as<Gguf<kCode>>(weights, first_row, inputs, out);
  });
}

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moefuse::cpu {

HWY_EXPORT(quantise_on_target);
HWY_EXPORT(multiply_int8_on_target);

void quantise(std::span<const float> values, const Int8Batch& batch, std::int64_t row,
              std::int64_t first_column) {
  HWY_DYNAMIC_DISPATCH(quantise_on_target)(values, batch, row, first_column);
}

void multiply_int8(const Weights& weights, std::int64_t first_row, const Int8Batch& inputs,
                   const Rows& out) {
  HWY_DYNAMIC_DISPATCH(multiply_int8_on_target)(weights, first_row, inputs, out);
}

}  // namespace moefuse::cpu
#endif
