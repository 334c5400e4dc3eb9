// A math warp's share of a tile, in each orientation, and its side of the ring of stages.
#pragma once

#include "cuda/kernels/sm90/block_state.cuh"

namespace moefuse::cuda {

// The usual orientation, for full FP8 tiles. Each warp has 16 tokens, and all 256 weight rows as
// its columns.
struct TokenRowSums {
  Fragment<kHalfRows> halves[kHalves];

  static MOEFUSE_INLINE int token(int lower, int /*octet*/ = 0, int /*odd*/ = 0) {
    return fragment_row(lower);
  }
  static MOEFUSE_INLINE int weight_row(int /*lower*/, int octet, int odd) {
    return fragment_column(octet, odd);
  }
};

// Swapped. Each warp has 16 weight rows of each half, and the tokens as its columns, so the tile
// is padded to `kTokens` and not to 128. In a split tile, a pair's first block has the upper rows
// of each warp alone, and the second the lower ones.
template <int kTokens, bool kSplit = false>
struct WeightRowSums {
  Fragment<kTokens> halves[kHalves];

  static MOEFUSE_INLINE bool has_rows(int lower) { return !kSplit || lower == rank_in_cluster(); }
  static MOEFUSE_INLINE int token(int /*lower*/, int octet, int odd) {
    return fragment_column(octet, odd);
  }
  static MOEFUSE_INLINE int weight_row(int lower, int /*octet*/ = 0, int /*odd*/ = 0) {
    return fragment_row(lower);
  }
};

MOEFUSE_INLINE int warpgroup_row() { return warp_index() / kWarpgroupWarps * kWarpgroupRows; }

class StageReader {
 public:
  MOEFUSE_INLINE StageReader(const LayerParams& params, BlockState& state)
      : state_(&state),
        lane_(opaque(lane_index())),
        row_(opaque(fragment_row(0))),
        releases_(lane_ < cluster_blocks(params)) {}

  MOEFUSE_INLINE void wait_without_wgmma() const { state_->wait_until_full(cursor_); }

  MOEFUSE_INLINE void wait() const {
    wait_without_wgmma();
    fence_async_proxy();  // The gathered tokens were ordinary writes, and wgmma reads them next.
  }

  MOEFUSE_INLINE const Stage& operands() const { return state_->stages[cursor_.stage()]; }

  // These are for FP8 tiles.
  MOEFUSE_INLINE SharedOperand weights(int half, int first_row = 0) const {
    return {operands().tiles[half], first_row};
  }
  MOEFUSE_INLINE SharedOperand tokens(int first_row = 0) const {
    return {operands().tiles[kHalves], first_row};
  }
  MOEFUSE_INLINE float weight_scale(int half) const {
    return state_->weight_scales[cursor_.stage()][half];
  }
  MOEFUSE_INLINE float token_scale(int token) const {
    return state_->token_scales[cursor_.scale_vector()][token][cursor_.scale_in_vector()];
  }
  MOEFUSE_INLINE float row_token_scale(int lower) const { return token_scale(row_ + 8 * lower); }

  // Tells each block that writes to this stage: lane r tells block r.
  MOEFUSE_INLINE void release() const {
    __syncwarp();
    if (releases_) state_->stage_empty[cursor_.stage()].arrive_in_block(lane_);
  }

  MOEFUSE_INLINE void advance() { cursor_.advance(); }
  MOEFUSE_INLINE void end_tile() { cursor_.end_tile(); }

 private:
  BlockState* state_;
  Cursor cursor_;
  uint32_t lane_;
  uint32_t row_;
  bool releases_;
};

}  // namespace moefuse::cuda
