// What a tile's sums still lack after the main loop: whole rows' scales, the routing weight where
// it belongs on the input, and the bias.
#pragma once

#include "cuda/kernels/epilogue/sums.cuh"

namespace moefuse::cuda {

// Each thread fetches one weight row's value with `fetch(half, row)`. Then every sum gets
// `apply(sum, value)` with its own row's.
template <typename Sums, typename Fetch, typename Apply>
MOEFUSE_INLINE void apply_by_row(Sums& sums, Relay& relay, Fetch fetch, Apply apply) {
  static_assert(kMathThreads == kPanelRows);
  const float value = fetch(thread_index() / kHalfRows, thread_index() % kHalfRows);
  sync_math_warps();  // The relay's last contents have been read.
  relay[thread_index() / kHalfRows][thread_index() % kHalfRows] = value;
  sync_math_warps();  // Its new contents are complete.
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    sums.halves[half].for_each([&](float& sum, int lower, int octet, int odd) {
      apply(sum, relay[half][sums.weight_row(lower, octet, odd, thread_index())]);
    });
  }
}

// The projection is linear, so weighing its sums is weighing its input.
template <typename Sums>
MOEFUSE_INLINE void weigh_input(Sums& sums, const LayerParams& params, const Board& board,
                                Relay& relay, const Tile& tile) {
  const int token = thread_index();
  float weight = 0.0F;
  if (token < tile.tokens) {
    const SlotHome home = home_of(tile.slots[token]);
    weight = kHasPeers && !tile.is_shared()
                 ? at_peer(params, home.rank, params.workspace.weights)[home.slot]
                 : board.weight_of(params, tile.bank(), tile.slots[token]);
  }
  sync_math_warps();  // The relay's last contents have been read.
  if (token < kMostTokens) relay[0][token] = weight;
  sync_math_warps();  // Its new contents are complete.
#pragma unroll
  for (auto& half : sums.halves) {
    half.for_each([&](float& sum, int lower, int octet, int odd) {
      sum *= relay[0][sums.token(lower, octet, odd)];
    });
  }
}

template <typename F, typename Sums>
MOEFUSE_INLINE void adjust(Sums& sums, const LayerParams& params, const Board& board, Relay& relay,
                           const Tile& tile) {
  if (F::scales_whole_rows(tile)) {
    const auto scale = [&](int half, int row) {
      return load_float(F::scales(params, tile, half, row), F::scale_dtype(tile));
    };
    apply_by_row(sums, relay, scale, [](float& sum, float value) { sum *= value; });
  }
  if constexpr (F::kKind.weight_on_input) {
    if (!tile.is_down()) weigh_input(sums, params, board, relay, tile);
  }
  const auto has_bias = [&](int half) { return F::matrix(params, tile, half).bias != nullptr; };
  if (kExperts.has_bias && (has_bias(0) || has_bias(1))) {
    const auto bias = [&](int half, int row) {
      if (!has_bias(half)) return 0.0F;
      const MatrixWeights& weights = F::matrix(params, tile, half);
      row = min(F::first_row(tile, half) + row, tile.weight_rows() - 1);
      return load_float({weights.bias, weights.bias_expert_stride, weights.bias_type}, tile.expert,
                        row * weights.bias_stride);
    };
    apply_by_row(sums, relay, bias, [](float& sum, float value) { sum += value; });
  }
}

}  // namespace moefuse::cuda
