// Vectors run along K, so weights are read as they lie. Lane j of a result adds the products of
// columns j, j + kLanes, ... in that order, and the lanes are summed at the end. Tiles and panels
// only change which results are in flight together, so they cannot change the bits.
#include "cpu/gemm.h"

#include <algorithm>
#include <array>

#include "cpu/parallel.h"
#include "cpu/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm.cpp"
#include <hwy/foreach_target.h>
// These must follow foreach_target.h.
#include <hwy/highway.h>

#include "cpu/formats/decoders-inl.h"

HWY_BEFORE_NAMESPACE();
namespace moefuse::cpu::HWY_NAMESPACE {
namespace {

// A tile's sums, a vector of each of its rows and one of an input fill the registers.
constexpr bool kHas32Registers = HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && kLanes == 16);
constexpr int kTileRows = kHas32Registers ? 4 : 3;
constexpr int kTileInputs = kHas32Registers ? 6 : 4;
// A panel and a tile's inputs fit a 32 KB cache.
constexpr std::int64_t kPanelColumns = 3 * kScaleBlock;
// How many vectors of columns ahead of their use transposed weights are asked for.
constexpr std::int64_t kStreamLead = 16;
// How far beyond the next tile's start scaled weights are asked for.
constexpr std::int64_t kLeadBytes = 2048;
static_assert(kPanelRows % kTileRows == 0 && kFp8ScaleColumns % kLanes == 0);

template <int kInputs, std::size_t kRows = kTileRows>
using TileSums = std::array<std::array<Vector, kRows>, kInputs>;

template <int kInputs, std::size_t kRows>
HWY_INLINE void add_products(const std::array<Vector, kRows>& weights, const float* const* inputs,
                             std::int64_t column, TileSums<kInputs, kRows>& sums) {
#pragma GCC unroll 8
  for (int i = 0; i < kInputs; ++i) {
    const Vector input = hn::Load(Floats(), inputs[i] + column);
#pragma GCC unroll 8
    for (std::size_t r = 0; r < kRows; ++r) sums[i][r] = hn::MulAdd(weights[r], input, sums[i][r]);
  }
}

HWY_INLINE float total(Vector sums) { return hn::GetLane(hn::SumOfLanes(Floats(), sums)); }

// A tile or panel that hangs over the end repeats the last row, and drops those results.
HWY_INLINE std::int64_t source_row(const Product& product, std::int64_t n) {
  return product.first_row + std::min(n, product.num_rows - 1);
}

template <typename Decoder>
HWY_INLINE Decoder decoder_of(const Weights& weights, std::int64_t row) {
  Decoder decoder{};
  decoder.start_row(weights, row);
  return decoder;
}

template <typename Decoder>
HWY_INLINE void prefetch(const Decoder& decoder, std::int64_t first, std::int64_t count) {
  for (std::int64_t i = 0; i < count; i += Decoder::kColumnsInLine) {
    __builtin_prefetch(decoder.at(first + i), 0, 2);
  }
}

template <int kInputs, std::size_t kRows>
HWY_INLINE void write_totals(const Product& product, std::int64_t first, std::int64_t spacing,
                             const TileSums<kInputs, kRows>& sums) {
#pragma GCC unroll 8
  for (int i = 0; i < kInputs; ++i) {
#pragma GCC unroll 8
    for (int r = 0; r < static_cast<int>(kRows); ++r) {
      const std::int64_t n = first + r * spacing;
      if (n < product.num_rows) product.out[i * product.out_stride + n] = total(sums[i][r]);
    }
  }
}

template <typename Decoder>
concept Scaled = requires {
  Decoder::kUnit;
};

template <typename Decoder>
using ScalesOf = ScaleReader<Decoder::kUnit>;

// Calls `use(r, column, vector)` for up to a span of the rows' columns, which it counts from 0.
template <Scaled Decoder, std::size_t kRows>
HWY_INLINE void decode_span(const Weights& weights, ScalesOf<Decoder>& scales,
                            const std::array<std::int64_t, kRows>& rows, std::int64_t first_column,
                            std::size_t columns, const auto& before_step, const auto& use) {
  static_assert(kRows <= ScalesOf<Decoder>::kMostRows);
  scales.read(rows, first_column, columns);
  std::array<Decoder, kRows> decoders;
#pragma GCC unroll 8
  for (std::size_t r = 0; r < kRows; ++r) decoders[r].start_row(weights, rows[r], first_column);
  alignas(64) std::array<std::array<typename Decoder::Unpacked, kPieceColumns>, kRows> codes;
  const auto unpack = [&](std::size_t first, std::size_t count) MOEFUSE_LAMBDA {
#pragma GCC unroll 8
    for (std::size_t r = 0; r < kRows; ++r)
      decoders[r].unpack(first, count, scales[r], codes[r].data());
  };
  for (std::size_t first = 0; first < columns; first += kPieceColumns) {
    const std::size_t count = std::min(kPieceColumns, columns - first);
    // A whole piece has loops of a known length, which is a few per cent faster.
    count == kPieceColumns ? unpack(first, kPieceColumns) : unpack(first, count);
    for (std::size_t i = 0; i < count; i += Decoder::kStep) {
      before_step();
#pragma GCC unroll 8
      for (std::size_t r = 0; r < kRows; ++r) {
        decoders[r].decode(first + i, codes[r].data(), i, scales[r],
                           [&](int v, Vector weights)
                               MOEFUSE_LAMBDA { use(r, first + i + v * kLanes, weights); });
      }
    }
  }
}

// With few inputs memory is the limit, and weights go from there straight to registers. A tile's
// rows are `spacing` apart, so that each continues the stream of the tile before: single rows are
// too short for the hardware's prefetcher, and prefetch instructions only slow it down.
template <typename Decoder, int kInputs, int kRows>
HWY_NOINLINE void stream_tile(const Product& product, std::int64_t first, std::int64_t spacing) {
  const Weights& weights = product.weights;
  std::array<const float*, kInputs> inputs;
  std::copy_n(product.inputs.begin(), kInputs, inputs.begin());
  std::array<Decoder, kRows> decoders;
  TileSums<kInputs, kRows> sums;
  for (int r = 0; r < kRows; ++r) {
    decoders[r].start_row(weights, source_row(product, first + r * spacing));
    for (int i = 0; i < kInputs; ++i) sums[i][r] = hn::Zero(Floats());
  }
  for (std::int64_t column = 0; column < weights.columns; column += kLanes) {
    std::array<Vector, kRows> decoded;
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) decoded[r] = decoders[r](column);
    add_products<kInputs>(decoded, inputs.data(), column, sums);
  }
  write_totals<kInputs>(product, first, spacing, sums);
}

// Decoding leaves too few loads in flight for the hardware's prefetcher. So these rows are
// adjacent, and each step asks for as many of the bytes after them as it reads.
template <Scaled Decoder, int kInputs, int kRows>
HWY_NOINLINE void scaled_tile(const Product& product, ScalesOf<Decoder>& scales,
                              std::int64_t first) {
  std::array<const float*, kInputs> inputs;
  std::copy_n(product.inputs.begin(), kInputs, inputs.begin());
  std::array<std::int64_t, kRows> rows;
  TileSums<kInputs, kRows> sums;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    rows[r] = source_row(product, first + r);
    for (int i = 0; i < kInputs; ++i) sums[i][r] = hn::Zero(Floats());
  }
  const auto add = [&](std::size_t r, std::int64_t column, Vector weights) MOEFUSE_LAMBDA {
#pragma GCC unroll 8
    for (int i = 0; i < kInputs; ++i) {
      sums[i][r] = hn::MulAdd(weights, hn::Load(Floats(), inputs[i] + column), sums[i][r]);
    }
  };
  const auto* ahead = decoder_of<Decoder>(product.weights, rows[0] + kRows).at(0) + kLeadBytes;
  const auto look_ahead = [&]() MOEFUSE_LAMBDA {
    constexpr int kBytes = kRows * Decoder::kStep * kLineBytes / Decoder::kColumnsInLine;
    for (int i = 0; i < kBytes; i += kLineBytes) __builtin_prefetch(ahead + i);
    ahead += kBytes;
  };
  const std::int64_t columns = product.weights.columns;
  for (std::int64_t column = 0; column < columns; column += kSpanColumns) {
    const std::int64_t size = std::min(kSpanColumns, columns - column);
    decode_span<Decoder>(product.weights, scales, rows, column, size, look_ahead, add);
    for (const float*& input : inputs) input += size;
  }
  write_totals<kInputs>(product, first, 1, sums);
}

// With many inputs arithmetic is the limit, and weights are decoded once for all of them.
struct Panel {
  std::int64_t first_column;
  std::int64_t columns;
  alignas(64) std::array<std::array<float, kPanelColumns>, kPanelRows> weights;
  std::array<std::array<Vector, kPanelRows>, kMaxInputs> sums;
};

// The first inputs' tile, which also fills its rows of the panel. Its arithmetic hides the wait for
// the weights.
template <typename Decoder>
HWY_NOINLINE void decoding_tile(const Product& product, std::int64_t first, Panel& panel,
                                int first_row) {
  const Weights& weights = product.weights;
  const std::int64_t first_column = panel.first_column;
  const std::int64_t last_column = first_column + panel.columns;
  std::array<const float*, kTileInputs> inputs;
  std::copy_n(product.inputs.begin(), kTileInputs, inputs.begin());
  std::array<Decoder, kTileRows> decoders;
  TileSums<kTileInputs> sums;
#pragma GCC unroll 8
  for (int r = 0; r < kTileRows; ++r) {
    decoders[r].start_row(weights, source_row(product, first + first_row + r));
#pragma GCC unroll 8
    for (int i = 0; i < kTileInputs; ++i) sums[i][r] = panel.sums[i][first_row + r];
  }
  for (std::int64_t column = first_column; column < last_column; column += kLanes) {
    std::array<Vector, kTileRows> decoded;
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      decoded[r] = decoders[r](column);
      hn::Store(decoded[r], Floats(), &panel.weights[first_row + r][column - first_column]);
    }
    add_products<kTileInputs>(decoded, inputs.data(), column, sums);
  }
#pragma GCC unroll 8
  for (int i = 0; i < kTileInputs; ++i) {
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) panel.sums[i][first_row + r] = sums[i][r];
  }
}

template <int kInputs>
HWY_NOINLINE void panel_tile(Panel& panel, int first_row, const float* const* all_inputs,
                             int first_input) {
  std::array<const float*, kInputs> inputs;
  TileSums<kInputs> sums;
#pragma GCC unroll 8
  for (int i = 0; i < kInputs; ++i) {
    inputs[i] = all_inputs[first_input + i] + panel.first_column;
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) sums[i][r] = panel.sums[first_input + i][first_row + r];
  }
  for (std::int64_t column = 0; column < panel.columns; column += kLanes) {
    std::array<Vector, kTileRows> weights;
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) {
      weights[r] = hn::Load(Floats(), &panel.weights[first_row + r][column]);
    }
    add_products<kInputs>(weights, inputs.data(), column, sums);
  }
#pragma GCC unroll 8
  for (int i = 0; i < kInputs; ++i) {
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r) panel.sums[first_input + i][first_row + r] = sums[i][r];
  }
}

// Scaled formats need too many registers to decode beside a tile's sums.
template <Scaled Decoder>
HWY_NOINLINE void decoding_tile(const Product& product, std::int64_t first, Panel& panel,
                                int first_row) {
  std::array<std::int64_t, kTileRows> rows;
  for (int r = 0; r < kTileRows; ++r) rows[r] = source_row(product, first + first_row + r);
  ScalesOf<Decoder> scales(product.weights, source_row(product, product.num_rows));
  decode_span<Decoder>(
      product.weights, scales, rows, panel.first_column, panel.columns, [] {},
      [&](std::size_t r, std::int64_t column, Vector weights)
          MOEFUSE_LAMBDA { hn::Store(weights, Floats(), &panel.weights[first_row + r][column]); });
  panel_tile<kTileInputs>(panel, first_row, product.inputs.data(), 0);
}

template <typename Decoder>
void multiply_panel(const Product& product, std::int64_t first) {
  const Weights& weights = product.weights;
  const int num_inputs = static_cast<int>(product.inputs.size());
  // Each tile asks for a share of the next rows, so that memory works while the tiles do. It takes
  // them to follow each other, as they nearly always do.
  const auto next = decoder_of<Decoder>(weights, product.first_row + first + kPanelRows);
  const std::int64_t ahead = kPanelRows * weights.columns;
  const std::int64_t tiles = ceil_div(weights.columns, kPanelColumns) *
                             ceil_div(num_inputs, kTileInputs) * (kPanelRows / kTileRows);
  const std::int64_t share =
      ceil_div(ahead, tiles * Decoder::kColumnsInLine) * Decoder::kColumnsInLine;
  std::int64_t asked = 0;
  Panel panel;
  for (int i = 0; i < num_inputs; ++i) panel.sums[i].fill(hn::Zero(Floats()));
  for (std::int64_t column = 0; column < weights.columns; column += kPanelColumns) {
    panel.first_column = column;
    panel.columns = std::min(kPanelColumns, weights.columns - column);
    for (int i = 0; i < num_inputs; i += kTileInputs) {
      for (int r = 0; r < kPanelRows; r += kTileRows) {
        prefetch(next, asked, std::min(share, ahead - asked));
        asked += share;
        if (i == 0) {
          decoding_tile<Decoder>(product, first, panel, r);
          continue;
        }
        with_constant<kTileInputs>(std::min(kTileInputs, num_inputs - i), [&]<int kInputs>() {
          panel_tile<kInputs>(panel, r, product.inputs.data(), i);
        });
      }
    }
  }
  const std::int64_t rows = std::min<std::int64_t>(kPanelRows, product.num_rows - first);
  for (int i = 0; i < num_inputs; ++i) {
    for (int r = 0; r < rows; ++r) {
      product.out[i * product.out_stride + first + r] = total(panel.sums[i][r]);
    }
  }
}

template <typename Decoder>
void multiply_as(const Product& product) {
  if (product.inputs.size() > kTileInputs) {
    for (std::int64_t n = 0; n < product.num_rows; n += kPanelRows) {
      multiply_panel<Decoder>(product, n);
    }
    return;
  }
  with_constant<kTileInputs>(std::ssize(product.inputs), [&]<int kInputs>() {
    if constexpr (Scaled<Decoder>) {
      constexpr int kRows = kInputs <= 2 ? 4 : kTileRows;
      ScalesOf<Decoder> scales(product.weights, source_row(product, product.num_rows));
      for (std::int64_t n = 0; n < product.num_rows; n += kRows) {
        scaled_tile<Decoder, kInputs, kRows>(product, scales, n);
      }
    } else {
      // More streams keep more of memory busy.
      constexpr int kRows = kInputs == 1 ? 6 : kInputs == 2 ? 4 : kTileRows;
      const std::int64_t tiles = ceil_div(product.num_rows, kRows);
      for (std::int64_t n = 0; n < tiles; ++n)
        stream_tile<Decoder, kInputs, kRows>(product, n, tiles);
    }
  });
}

// In transposed weights, vectors run across rows. The sums that would be one vector's lanes are
// made one after the other and then put in a vector, so the bits are those of the other tiles.
constexpr int kTransposedVectors = 3;
constexpr std::int64_t kTransposedRows = kTransposedVectors * kLanes;

template <typename Decoder, int kInputs>
HWY_NOINLINE void transposed_tile(const Product& product, std::int64_t first,
                                  std::int64_t first_input) {
  const Weights& weights = product.weights;
  const float* const* inputs = &product.inputs[first_input];
  const std::int64_t count = std::min(kTransposedRows, product.num_rows - first);
  std::array<std::int64_t, kTransposedVectors> rows;
  for (int v = 0; v < kTransposedVectors; ++v) {
    rows[v] = product.first_row + first + std::min(v * kLanes, count - kLanes);
  }
  std::array<std::array<std::array<float, kTransposedRows>, kLanes>, kInputs> lane_sums;
  for (std::int64_t lane = 0; lane < kLanes; ++lane) {
    std::array<std::array<Vector, kTransposedVectors>, kInputs> sums;
    for (int i = 0; i < kInputs; ++i) sums[i].fill(hn::Zero(Floats()));
    for (std::int64_t column = lane; column < weights.columns; column += kLanes) {
      prefetch(decoder_of<Decoder>(weights, column + kStreamLead * kLanes), rows[0],
               kTransposedRows);
      const auto decoder = decoder_of<Decoder>(weights, column);
#pragma GCC unroll 8
      for (int v = 0; v < kTransposedVectors; ++v) {
        const Vector decoded = decoder(rows[v]);
#pragma GCC unroll 8
        for (int i = 0; i < kInputs; ++i) {
          sums[i][v] = hn::MulAdd(decoded, hn::Set(Floats(), inputs[i][column]), sums[i][v]);
        }
      }
    }
#pragma GCC unroll 32
    for (int n = 0; n < kInputs * kTransposedVectors; ++n) {
      const int i = n / kTransposedVectors;
      const int v = n % kTransposedVectors;
      hn::StoreU(sums[i][v], Floats(), &lane_sums[i][lane][v * kLanes]);
    }
  }
  for (int i = 0; i < kInputs; ++i) {
    float* out = product.out + (first_input + i) * product.out_stride + first;
    for (std::int64_t n = 0; n < count; ++n) {
      std::array<float, kLanes> lanes;
      for (std::int64_t lane = 0; lane < kLanes; ++lane) lanes[lane] = lane_sums[i][lane][n];
      out[n] = total(hn::LoadU(Floats(), lanes.data()));
    }
  }
}

template <typename Decoder>
void multiply_unscaled(const Product& product) {
  if (!product.weights.transposed) return multiply_as<Decoder>(product);
  const std::int64_t inputs = std::ssize(product.inputs);
  for (std::int64_t n = 0; n < product.num_rows; n += kTransposedRows) {
    for (std::int64_t i = 0; i < inputs; i += kTileInputs) {
      with_constant<kTileInputs>(
          std::min<std::int64_t>(kTileInputs, inputs - i),
          [&]<int kInputs>() { transposed_tile<Decoder, kInputs>(product, n, i); });
    }
  }
}

}  // namespace

void multiply_on_target(const Product& product) {
  with_code<Scales::kNone>(product.weights.dtype,
                           [&]<DType kCode>() { multiply_unscaled<Decoder<kCode>>(product); });
  with_code<Scales::kInTensor>(product.weights.dtype,
                               [&]<DType kCode>() { multiply_as<Decoder<kCode>>(product); });
}

}  // namespace moefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace moefuse::cpu {

HWY_EXPORT(multiply_on_target);

void multiply(const Product& product) { HWY_DYNAMIC_DISPATCH(multiply_on_target)(product); }

}  // namespace moefuse::cpu
#endif
