// The warps that fill the stages. Weights and tokens have warps of their own, so that a down tile's
// weights stream in while its tokens are still being computed.
#pragma once

#include "cuda/kernels/block_state.cuh"

namespace moefuse::cuda {

// The next tile is claimed this many steps before the last load, which hides the claim's latency.
constexpr int kClaimAhead = 3;

// The scales of one half of a tile, step by step.
MOEFUSE_INLINE const float* weight_scales_of(const ProjectionWeights& weights, const Tile& tile,
                                             int half) {
  // The last down tile's second half may lie past H. It reads zeros, and any scale will do.
  const int row = tile.is_down() ? min(tile.first_weight_row(half), kHidden - 1) / kBlock
                                 : half * tile.gate_up_blocks() + tile.block;
  return weights.scales + tile.expert * weights.scale_expert_stride +
         row * weights.scale_row_stride;
}

// The blocks of a pair multiply the same weights, so each loads one half for both.
MOEFUSE_INLINE void load_weights(const ExpertsParams& params, BlockState& state) {
  const int lane = opaque(lane_index());
  Cursor cursor;
  for (uint32_t number = 0;; ++number) {
    const Tile& tile = state.wait_for_tile(number);
    if (tile.phase == Phase::kEnd) break;

    const ProjectionWeights& weights = tile.weights(params);
    const float* scales = weight_scales_of(weights, tile, lane % kHalves);
    const int steps = tile.depth_blocks();
    const int expert = tile.expert;
    const int rows[kHalves] = {tile.first_weight_row(params.paired ? rank_in_cluster() : 0),
                               tile.first_weight_row(1)};
    const CachePolicy policy =
        tile.is_only_reader ? CachePolicy::streaming() : CachePolicy::normal();

#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.advance()) {
      state.wait_until_empty(cursor);
      Barrier& full = state.stage_full[cursor.stage()];
      auto& halves = state.weights[cursor.stage()];
      if (is_elected_lane()) {
        full.arrive_expecting(sizeof(halves));
        const BoxOrigin origin = {step * kBlock, rows[0], expert};
        if (params.paired) {
          load_box_for_pair(halves[rank_in_cluster()], weights.map, origin, full, policy);
        } else {
          load_box(halves[0], weights.map, origin, full, policy);
          load_box(halves[1], weights.map, {origin.byte, rows[1], expert}, full, policy);
        }
        if (step == max(steps - 1 - kClaimAhead, 0)) state.tile_wanted.arrive_in_block(0);
      }
      if (lane < kHalves) {
        copy_async(state.weight_scales[cursor.stage()][lane], scales + step);
        full.arrive_after_copies();
      }
    }
  }
  // Keeps the block alive until its partner has made its last arrival here.
  for (int i = 0; i < kStages; ++i, cursor.advance()) state.wait_until_empty(cursor);
}

// Hopper's tensor memory accelerator cannot gather, so two warps copy the token rows: eight
// threads to a row, and eight rows to a round. Each copy has a pointer of its own: one that reused
// another's registers would wait for it, and the step would outlast its 1024 cycles of products.
class TokenGather {
 public:
  MOEFUSE_INLINE TokenGather(const ExpertsParams& params, BlockState& state, const Tile& tile)
      : state_(state), tile_(tile), tokens_(tile.tokens), pitch_(padded_width(tile.depth())) {
    const Workspace& workspace = params.workspace;
    const QuantizedRows& source =
        tile.is_down() ? workspace.banks[tile.bank()].intermediate : workspace.input;
    const int row = thread() / kPieces;
    const int piece = thread() % kPieces;
    scales_ = source.scales;
    destination_ = opaque(shared_address(&state.tokens[0].piece(row, piece)));
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      sources_[round] = source.values + (tile.input_rows[round * kRowsPerRound + row] * pitch_ +
                                         piece * static_cast<uint32_t>(sizeof(uint4)));
    }
  }

  MOEFUSE_INLINE void copy_step(Cursor cursor) {
    const uint32_t destination = destination_ + cursor.stage() * sizeof(state_.tokens[0]);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if ((round == 1 || round == 2 || (round > 0 && round % 4 == 0)) &&
          round * kRowsPerRound >= tokens_) {
        break;
      }
      copy_piece_async(destination + round * kGatherThreads * sizeof(uint4), sources_[round]);
    }
    if (cursor.scale_in_piece() == 0) copy_scales(cursor);
  }

  // In assembly, or the compiler keeps one offset for them all and adds it before each copy.
  MOEFUSE_INLINE void advance() {
#pragma unroll
    for (const uint8_t*& source : sources_)
      asm volatile("add.u64 %0, %0, %1;" : "+l"(source) : "n"(kBlock));
  }

 private:
  static constexpr int kPieces = SwizzledTile<kTileTokens>::kPiecesPerRow;
  static constexpr int kRowsPerRound = kGatherThreads / kPieces;
  static constexpr int kRounds = kTileTokens / kRowsPerRound;
  static_assert(kRowsPerRound % 8 == 0, "a thread's rows are all swizzled alike");

  static MOEFUSE_INLINE uint32_t thread() { return threadIdx.x % kGatherThreads; }

  MOEFUSE_INLINE void copy_scales(Cursor cursor) {
#pragma unroll
    for (int first = 0; first < kTileTokens; first += kGatherThreads) {
      const int row = first + thread();
      if (row >= tokens_) break;
      copy_piece_async(shared_address(state_.token_scales[cursor.scale_piece()][row]),
                       scales_ + tile_.input_rows[row] * scale_pitch(pitch_));
    }
    scales_ += kScalesPerPiece;
  }

  BlockState& state_;
  const Tile& tile_;
  int tokens_;
  uint32_t pitch_;
  const float* scales_;
  uint32_t destination_;
  const uint8_t* sources_[kRounds];
};

MOEFUSE_INLINE void gather_tokens(const ExpertsParams& params, BlockState& state) {
  Cursor cursor;
  for (uint32_t number = 0;; ++number) {
    const Tile& tile = state.wait_for_tile(number);
    if (tile.phase == Phase::kEnd) break;
    // Acquires the intermediate that other blocks wrote.
    if (!tile.input_is_ready) wait_for_count(tile.finished_gate_up(params), tile.gate_up_blocks());

    TokenGather gather(params, state, tile);
#pragma unroll 1
    for (int steps = tile.depth_blocks(); steps > 0; --steps, cursor.advance()) {
      state.wait_until_empty(cursor);
      gather.copy_step(cursor);
      state.stage_full[cursor.stage()].arrive_after_copies();
      gather.advance();
    }
    cursor.end_tile();
  }
  wait_for_async_copies();
}

}  // namespace moefuse::cuda
