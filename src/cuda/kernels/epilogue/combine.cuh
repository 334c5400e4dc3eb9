// The last phase: the weighted sum of each token's slots, in slot order and in FP32, with the
// shared expert last.
#pragma once

#include "cuda/kernels/epilogue/outputs.cuh"
#include "cuda/kernels/peers/exchange.cuh"
#include "cuda/kernels/queue/scheduler.cuh"

namespace moefuse::cuda {

constexpr bool kHasIdentities = kExperts.first_identity < kNumExperts;
constexpr bool kIsScaled = kExperts.output_scale != 1.0F;

// One warp's unit of work: one token's outputs from one down panel.
class CombineUnit {
 public:
  MOEFUSE_INLINE void load(const LayerParams& params, const Board& board, int unit) {
    token_ = unit / kDownPanels;
    panel_ = unit % kDownPanels;
    const int my_slot = token_ * kTopK + min(lane_index(), kTopK - 1);
    weight_ = board.weight_of(params, kRoutedBank, my_slot);
    // Otherwise every slot has an output, and the loads need not wait for the ids.
    if (kHasIdentities || kExperts.has_expert_map || params.source.ids.data != nullptr ||
        params.source.bias_rows.rows.data != nullptr || params.source.skip != nullptr) {
      // Without these, a skipped token's sum is +0 as it stands.
      if constexpr (kHasShared || kIsScaled) is_skipped_ = is_skipped(params.source, token_);
      const int id = board.id_of(params, my_slot);
      stored_ = __ballot_sync(kAllLanes, id != kSkipped && id < kExperts.first_identity);
      if constexpr (kHasIdentities)
        identities_ = __ballot_sync(kAllLanes, id >= kExperts.first_identity);
    }
    const auto vector = [&](int bank, int slot) {
      return __ldcs(output_vectors(params, bank, slot, panel_) + lane_index());
    };
#pragma unroll
    for (int choice = 0; choice < kTopK; ++choice) {
      if (has(stored_, choice)) vectors_[choice] = vector(kRoutedBank, token_ * kTopK + choice);
    }
    if constexpr (kHasShared) {
      shared_vector_ = vector(kSharedBank, token_);
      shared_weight_ = board.weight_of(params, kSharedBank, token_);
    }
  }

  MOEFUSE_INLINE void finish(const LayerParams& params, const Board& board) const {
    const Pairs input = kHasIdentities && identities_ != 0 ? load_input(params) : Pairs{};
    Pairs sums = {};
#pragma unroll
    for (int choice = 0; choice < kTopK; ++choice) {
      const float weight = __shfl_sync(kAllLanes, weight_, choice);
      if (has(stored_, choice)) {
        sums.add(Pairs::of(vectors_[choice]), kExperts.routed.kind.weight_on_input ? 1.0F : weight);
      }
      if (kHasIdentities && has(identities_, choice)) sums.add(input, weight);
    }
    if constexpr (kIsScaled) sums.scale(kExperts.output_scale);
    if constexpr (kHasShared) {
      sums.add(Pairs::of(shared_vector_),
               kExperts.shared.kind.weight_on_input ? 1 : shared_weight_);
    }
    if (is_skipped_) sums = {};
    if (kHasPeers && board.has_lost_peer) sums.add(sums, math::from_bits(~0U));
    sums.transpose();
    if (column() < kHidden) {
      store_eight(params.out, token_, column(),
                  {sums.even[0], sums.odd[0], sums.even[1], sums.odd[1], sums.even[2], sums.odd[2],
                   sums.even[3], sums.odd[3]},
                  params.out_is_aligned);
    }
    if (params.discards_outputs) discard(params);
  }

 private:
  struct Pairs {
    static MOEFUSE_INLINE Pairs of(uint4 vector) {
      return of(Packed<DType::kBF16, 8>{{vector.x, vector.y, vector.z, vector.w}});
    }

    template <DType kType>
    static MOEFUSE_INLINE Pairs of(const Packed<kType, 8>& values) {
      return {{values[0], values[2], values[4], values[6]},
              {values[1], values[3], values[5], values[7]}};
    }

    MOEFUSE_INLINE void add(const Pairs& values, float weight) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        even[i] = fmaf(weight, values.even[i], even[i]);
        odd[i] = fmaf(weight, values.odd[i], odd[i]);
      }
    }

    MOEFUSE_INLINE void scale(float factor) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        even[i] *= factor;
        odd[i] *= factor;
      }
    }

    // Between the stored order and eight adjacent columns: a quad's lane q takes every pair q.
    MOEFUSE_INLINE void transpose() {
      transpose_in_quad(even);
      transpose_in_quad(odd);
    }

    float even[4];
    float odd[4];
  };

  static MOEFUSE_INLINE bool has(uint32_t choices, int choice) { return (choices >> choice) % 2; }

  MOEFUSE_INLINE int column() const {
    return panel_ * kPanelRows + lane_in_quad() / 2 * kHalfRows + quad_index() * 16 +
           lane_in_quad() % 2 * 8;
  }

  // The very columns that this lane will write, so `out` may be x.
  MOEFUSE_INLINE Pairs load_input(const LayerParams& params) const {
    using Values = Packed<kInput.x, 8>;
    Values values = {};
    if (column() < kHidden) {
      values = Values::load<kInput.aligned>(address_of(params.x, kInput.x, token_, column()));
    }
    Pairs pairs = Pairs::of(values);
    pairs.transpose();
    return pairs;
  }

  MOEFUSE_INLINE void discard(const LayerParams& params) const {
    constexpr int kLineVectors = kLineBytes / sizeof(uint4);
    constexpr int kLines = kWarpSize / kLineVectors;
    __syncwarp();  // Every lane has read them.
#pragma unroll
    for (int line = lane_index(); line < kTopK * kLines; line += kWarpSize) {
      discard_line(output_vectors(params, kRoutedBank, token_ * kTopK + line / kLines, panel_) +
                   line % kLines * kLineVectors);
    }
  }

  int token_;
  int panel_;
  bool is_skipped_ = false;
  // One bit for each choice.
  uint32_t stored_ = kAllLanes;
  uint32_t identities_ = 0;
  // Lane j has choice j's.
  float weight_;
  float shared_weight_;
  uint4 vectors_[kTopK];
  uint4 shared_vector_;
};

// Units are dealt out by block number. That is safe for a block that starts late, since no block
// waits for another's combine.
MOEFUSE_INLINE bool has_combine_units(const LayerParams& params) {
  return blockIdx.x * kMathWarps < params.tokens * kDownPanels;
}

// For the scheduler warp, after the block's last tile.
MOEFUSE_INLINE void start_combine(const LayerParams& params, Board& board, DownTiles tiles) {
  uint32_t* const finished = params.workspace.finished_down;
  // The herald waits even without tokens, since the next call overwrites what the peers read.
  const bool waits = has_combine_units(params) || (kHasPeers && is_herald(board));
  if (lane_index() == 0) {
    // Releases the outputs of all this block's down tiles.
    if constexpr (kHasPeers) fence_for_peers();
    if (tiles.own > 0) add_release(finished, tiles.own);
    // Acquires every block's, and the barrier passes that on to the math warps.
    if (waits) wait_for_count(finished, tiles.all);
  }
  if (!waits) return;
  if constexpr (kHasPeers) finish_with_peers(params, board);
  if (lane_index() == 0) board.outputs_ready.arrive();
}

MOEFUSE_INLINE void combine(const LayerParams& params, Board& board) {
  // About 16 loads in flight for each thread fill the memory bus.
  constexpr int kAtOnce = smaller(ceil_div(16, kTopK), 4);
  const int units = params.tokens * kDownPanels;
  const int stride = gridDim.x * kMathWarps;
  if (!has_combine_units(params)) return;
  if (thread_index() == 0) board.outputs_ready.wait(0);
  sync_math_warps();

#pragma unroll 1
  for (int first = blockIdx.x * kMathWarps + warp_index(); first < units;
       first += kAtOnce * stride) {
    CombineUnit batch[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * stride < units) batch[i].load(params, board, first + i * stride);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * stride < units) batch[i].finish(params, board);
    }
  }
}

}  // namespace moefuse::cuda
