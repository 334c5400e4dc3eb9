// The two warps that fill the stages with tokens. Even Hopper's tensor memory accelerator cannot
// gather.
#pragma once

#include "cuda/kernels/tiles/stages.cuh"

namespace moefuse::cuda {

// Eight threads to a row, and eight rows to a round.
template <typename F>
class TokenGather {
 public:
  MOEFUSE_INLINE TokenGather(const LayerParams& params, Ring& ring, const Tile& tile)
      : ring_(ring),
        tile_(tile),
        tokens_(tile.tokens),
        scale_pitch_(scale_pitch(tile.depth())),
        rows_(F::steps_per_stage(tile)) {
    const BankBuffers& buffers = params.workspace.banks[tile.bank()];
    const Rows& source = tile.is_down() ? buffers.intermediate : buffers.input;
    const uint32_t pitch = row_bytes(F::kRows, tile.depth());
    const int row = thread() / kVectors;
    const int vector = thread() % kVectors;
    values_ = source.values + vector * sizeof(uint4);
    scales_ = source.scales;
    // If these were worked out in every step, it would outlast its 1024 cycles of products.
    destination_ = opaque(shared_address(&ring.stages[0].weights[0].vector(row, vector)));
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      offsets_[round] = opaque(tile.input_rows[round * kRowsPerRound + row] * pitch);
    }
  }

  MOEFUSE_INLINE void copy_step(Cursor cursor, int step_in_stage) {
    const uint32_t destination = destination_ + cursor.stage() * sizeof(Stage);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if ((round <= 2 || round % 4 == 0) && round * kRowsPerRound >= tokens_) break;
#pragma unroll
      for (int part = 0; part < F::kTokenParts; ++part) {
        copy_vector_async(destination + rows_.offset(step_in_stage, part) +
                              round * kGatherThreads * sizeof(uint4),
                          values_ + offsets_[round] + part * Part::kRowBytes);
      }
    }
    values_ += F::kTokenParts * Part::kRowBytes;
    if (is_fp8(F::kRows) && cursor.scale_in_vector() + step_in_stage == 0) copy_scales(cursor);
  }

 private:
  using Part = SwizzledRows<kMostTokens>;
  static constexpr int kVectors = Part::kVectorsPerRow;
  static constexpr int kRowsPerRound = kGatherThreads / kVectors;
  static constexpr int kRounds = kMostTokens / kRowsPerRound;
  static_assert(kRowsPerRound % 8 == 0, "a thread's rows are all swizzled alike");

  static MOEFUSE_INLINE uint32_t thread() { return threadIdx.x % kGatherThreads; }

  MOEFUSE_INLINE void copy_scales(Cursor cursor) {
#pragma unroll
    for (int first = 0; first < kMostTokens; first += kGatherThreads) {
      const int row = first + thread();
      if (row >= tokens_) break;
      copy_vector_async(shared_address(ring_.token_scales[cursor.scale_vector()][row]),
                        scales_ + tile_.input_rows[row] * scale_pitch_);
    }
    scales_ += kScalesPerVector;
  }

  Ring& ring_;
  const Tile& tile_;
  int tokens_;
  uint32_t scale_pitch_;
  TokenRows<F> rows_;
  const uint8_t* values_;
  const float* scales_;
  uint32_t destination_;
  uint32_t offsets_[kRounds];
};

MOEFUSE_INLINE void gather_tokens(const LayerParams& params, Board& board, Ring& ring) {
  Cursor cursor;
  for (uint32_t number = 0;; ++number) {
    const Tile& tile = board.wait_for_tile(number);
    if (tile.phase == Phase::kEnd) break;
    if (kHasPeers && tile.phase == Phase::kFetch) {
      board.fetch_seen.arrive_as_warp();
      continue;
    }
    if (!tile.input_is_ready) {
      // Acquires the rows that other blocks wrote.
      const auto [counter, count] = board.input_progress(params, tile);
      wait_for_count(counter, count);
    }

    with_format(tile, [&]<typename F>(F) {
      TokenGather<F> gather(params, ring, tile);
      const int per_stage = F::steps_per_stage(tile);
#pragma unroll 1
      for (int steps = F::steps(tile); steps > 0; steps -= per_stage) {
        ring.wait_until_empty(cursor);
#pragma unroll 1
        for (int i = 0; i < steps_in_stage<F>(steps, per_stage); ++i) gather.copy_step(cursor, i);
        ring.full[cursor.stage()].arrive_after_copies();
        cursor.advance(is_fp8(F::kRows) ? per_stage : 1);
      }
    });
    cursor.end_tile();
    board.finish_feeding(number);
  }
  wait_for_async_copies();
}

}  // namespace moefuse::cuda
