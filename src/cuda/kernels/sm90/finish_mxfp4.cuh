// What the sums of multiply_mxfp4.cuh still lack: their rows' bases, and the strays.
//
// Strays are rare, so each thread adds up one row's in FP32, straight from memory. With that, no
// weight is rounded, however far a row's scales lie apart.
#pragma once

#include "cuda/kernels/formats/rows.cuh"
#include "cuda/kernels/sm90/multiply_mxfp4.cuh"

namespace moefuse::cuda {

// The relay holds a value for each row of the panel, for this many tokens.
constexpr int kStrayTokens = kRelayTokens / kHalves;

// 32 codes times the same columns of a token, whose words lie a vector apart.
MOEFUSE_INLINE float stray_product(const uint32_t* codes, const uint32_t* token) {
  float sum = 0.0F;
#pragma unroll 1
  for (int word = 0; word < 8; ++word) {
    const uint32_t weights = E5m2Decoder(kUnitLevel)(codes[word / 2] >> word % 2 * 16).x;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      // e5m2 is the top of an F16.
      const float2 a =
          widen_pair(__byte_perm(weights, 0, pair == 0 ? 0x1404 : 0x3424), DType::kF16);
      const float2 b = widen_fp8_pair(token[4 * word], pair);
      sum = fmaf(a.y, b.y, fmaf(a.x, b.x, sum));
    }
  }
  return sum;
}

// One row's strays.
template <typename F>
class RowStrays {
 public:
  MOEFUSE_INLINE RowStrays(const LayerParams& params, const Tile& tile, int half, int row,
                           uint32_t lowest)
      : scales_(reinterpret_cast<const uint8_t*>(F::scales(params, tile, half, row))),
        shift_(F::matrix(params, tile, half).scale_column_shift),
        lowest_(lowest) {
    const MatrixWeights& matrix = F::matrix(params, tile, half);
    row += F::first_row(tile, half);
    codes_ =
        reinterpret_cast<const Codes*>(matrix.codes + tile.expert * matrix.extra_expert_stride) +
        static_cast<int64_t>(row) * matrix.codes_row_stride;
    if (row >= tile.weight_rows()) return;
#pragma unroll 4
    for (int group = tile.depth() / kColumns - 1; group >= 0; --group) {
      if (!is_stray(group)) continue;
      first_ = group;
      end_ = max(end_, group + 1);
    }
  }

  MOEFUSE_INLINE float times(const LayerParams& params, const Tile& tile, int token) const {
    const BankBuffers& buffers = params.workspace.banks[tile.bank()];
    float sum = 0.0F;
#pragma unroll 1
    for (int group = first_; group < end_; ++group) {
      if (!is_stray(group)) continue;
      const GroupPlace place = place_of(tile.is_down() ? buffers.intermediate : buffers.input,
                                        F::kRows, tile.depth(), tile.input_rows[token], group / 4);
      const float product = stray_product(codes_[group].words, &place.vectors->x + group % 4);
      sum = fmaf(product * *place.scale, value_of(scale(group), DType::kF8E8M0), sum);
    }
    return sum;
  }

 private:
  static constexpr int kColumns = F::kStepDepth / 4;

  MOEFUSE_INLINE uint32_t scale(int group) const { return scales_[group * kColumns >> shift_]; }
  MOEFUSE_INLINE bool is_stray(int group) const {
    const uint32_t level = scale(group) - lowest_;
    return level > kTopLevel && (E5m2Decoder(level).lost_bits(codes_[group]) & kMagnitudeBits) != 0;
  }

  const uint8_t* scales_;
  const Codes* codes_;
  int shift_;
  uint32_t lowest_;
  int first_ = 0;
  int end_ = 0;
};

// The relay has the rows' bases.
template <typename F, typename Sums>
MOEFUSE_INLINE void add_strays(Sums& sums, const LayerParams& params, Relay& relay,
                               const Tile& tile) {
  const uint32_t thread = opaque(thread_index());
  const int own_half = thread / kHalfRows;
  const int row = thread % kHalfRows;
  const RowStrays<F> strays(params, tile, own_half, row,
                            (__float_as_uint(relay[own_half][row]) >> 23) - kUnitLevel);
#pragma unroll 1
  for (int first = 0; first < uniform(tile.tokens); first += kStrayTokens) {
    __syncwarp();
    sync_math_warps();  // The relay's last contents have been read.
#pragma unroll 1
    for (int i = 0; i < kStrayTokens; ++i)
      relay[kHalves * i + own_half][row] = strays.times(params, tile, first + i);
    __syncwarp();
    sync_math_warps();  // Its new contents are complete.
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      sums.halves[half].for_each([&](float& sum, int lower, int octet, int odd) {
        const uint32_t token = sums.token(lower, octet, odd);
        if (token - token % kStrayTokens != first) return;
        sum += relay[kHalves * (token % kStrayTokens) + half]
                    [sums.weight_row(lower, octet, odd, thread)];
      });
    }
  }
}

template <typename F, typename Sums>
MOEFUSE_INLINE void finish_mxfp4(Sums& sums, const RowLevels<F>& levels, const LayerParams& params,
                                 Relay& relay, const Tile& tile) {
  const uint32_t thread = opaque(thread_index());
  // A quad's lanes each pass on one of its four rows.
  const int own = thread % 4;
  sync_math_warps();  // The relay's last contents have been read.
  relay[own / 2][fragment_row(own % 2, thread)] =
      __uint_as_float((levels.lowest(own) + kUnitLevel) << 23);
  const bool has_no_strays = sync_math_warps_and_agree(!levels.has_strays());
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    sums.halves[half].for_each([&](float& sum, int lower, int octet, int odd) {
      sum *= relay[half][sums.weight_row(lower, octet, odd, thread)];
    });
  }
  if (!has_no_strays) add_strays<F>(sums, params, relay, tile);
}

}  // namespace moefuse::cuda
