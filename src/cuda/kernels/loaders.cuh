// The warps that fill the stages. Weights and tokens have warps of their own, so that a down tile's
// weights stream in while its tokens are still being computed.
#pragma once

#include "cuda/kernels/block_state.cuh"

namespace moefuse::cuda {

// The next tile is claimed this many steps before the last load, which hides the claim's latency.
constexpr int kClaimAhead = 3;

// Lanes 0 and 1 of the weight warp each load one half, and its scale.
MOEFUSE_INLINE void load_weights(const ExpertsParams& params, BlockState& state) {
  const int half = lane_index();
  if (half >= kHalves) return;
  Cursor cursor;
  for (uint32_t number = 0;; ++number) {
    const Tile& tile = state.wait_for_tile(number);
    if (tile.phase == Phase::kEnd) break;

    const ProjectionWeights& weights = tile.weights(params);
    const int steps = tile.depth_blocks();
    const int expert = tile.expert;
    const int row = tile.first_weight_row(half);
    // The last down tile's second half may lie past H. It reads zeros, and any scale will do.
    const int scale_row =
        tile.is_down() ? min(row, kHidden - 1) / kBlock : half * tile.gate_up_blocks() + tile.block;
    const float* scales = weights.scales + expert * weights.scale_expert_stride +
                          scale_row * weights.scale_row_stride;
    const CachePolicy policy =
        tile.is_only_reader ? CachePolicy::streaming() : CachePolicy::normal();

#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.advance()) {
      state.wait_until_empty(cursor);
      Barrier& full = state.stage_full[cursor.stage()];
      SwizzledTile<kBlock>& destination = state.weights[cursor.stage()][half];
      full.arrive_expecting(sizeof(destination));
      load_box(destination, weights.map, {step * kBlock, row, expert}, full, policy);
      copy_async(state.weight_scales[cursor.stage()][half], scales + step);
      full.arrive_after_copies();
      if (half == 0 && step == max(steps - 1 - kClaimAhead, 0)) state.tile_wanted.arrive();
    }
  }
  wait_for_async_copies();
}

// Hopper's tensor memory accelerator cannot gather, so two warps copy the token rows: eight
// threads to a row, and eight rows at a time. Rows past the tile's last are left as they were;
// they only reach outputs that are never stored.
class TokenGather {
 public:
  MOEFUSE_INLINE TokenGather(const ExpertsParams& params, const Tile& tile)
      : tile_(tile), tokens_(tile.tokens) {
    const Workspace& workspace = params.workspace;
    source_ = tile.is_down() ? workspace.banks[tile.bank()].intermediate : workspace.input;
    const uint32_t pitch = padded_width(tile.depth());
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      offsets_[i] = source_row(value_row(i)) * pitch + piece() * sizeof(uint4);
    }
  }

  MOEFUSE_INLINE void copy_step(BlockState& state, Cursor cursor, int step) const {
    const uint8_t* values = source_.values + step * kBlock;
    uint4* first = &state.tokens[cursor.stage()].piece(value_row(0), piece());
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      if (value_row(i) < tokens_) copy_async(first[i * kGatherThreads], values + offsets_[i]);
    }
    if (cursor.scale_in_piece() != 0) return;
#pragma unroll
    for (int i = 0; i < kScaleRowsPerThread; ++i) {
      if (scale_row(i) >= tokens_) continue;
      copy_async(reinterpret_cast<uint4&>(state.token_scales[cursor.scale_piece()][scale_row(i)]),
                 source_.scales + (source_row(scale_row(i)) * scale_pitch(tile_.depth()) + step));
    }
  }

 private:
  static constexpr int kPieces = SwizzledTile<kTileTokens>::kPiecesPerRow;
  static constexpr int kRowsAtOnce = kGatherThreads / kPieces;
  static constexpr int kRowsPerThread = kTileTokens / kRowsAtOnce;
  static constexpr int kScaleRowsPerThread = kTileTokens / kGatherThreads;
  static_assert(kRowsAtOnce % 8 == 0, "a thread's rows are all swizzled alike");

  static MOEFUSE_INLINE uint32_t thread() { return threadIdx.x % kGatherThreads; }
  static MOEFUSE_INLINE int piece() { return thread() % kPieces; }
  static MOEFUSE_INLINE int value_row(int i) { return i * kRowsAtOnce + thread() / kPieces; }
  static MOEFUSE_INLINE int scale_row(int i) { return i * kGatherThreads + thread(); }

  MOEFUSE_INLINE uint32_t source_row(int row) const {
    const uint32_t slot = tile_.slots[row];
    return tile_.is_down() || tile_.is_shared() ? slot : slot / kTopK;
  }

  const Tile& tile_;
  QuantizedRows source_;
  int tokens_;
  // The host cuts a call into chunks whose buffers fit 32-bit offsets.
  uint32_t offsets_[kRowsPerThread];
};

MOEFUSE_INLINE void gather_tokens(const ExpertsParams& params, BlockState& state) {
  Cursor cursor;
  for (uint32_t number = 0;; ++number) {
    const Tile& tile = state.wait_for_tile(number);
    if (tile.phase == Phase::kEnd) break;

    const TokenGather gather(params, tile);
    const int steps = tile.depth_blocks();
    // Acquires the intermediate that other blocks wrote.
    if (!tile.input_is_ready) wait_for_count(tile.finished_gate_up(params), tile.gate_up_blocks());
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.advance()) {
      state.wait_until_empty(cursor);
      gather.copy_step(state, cursor, step);
      state.stage_full[cursor.stage()].arrive_after_copies();
    }
    cursor.end_tile();
  }
  wait_for_async_copies();
}

}  // namespace moefuse::cuda
