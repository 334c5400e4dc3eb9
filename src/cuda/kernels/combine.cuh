// The weighted sum of each token's slots, in slot order and in FP32, with the shared expert last.
#pragma once

#include "cuda/kernels/outputs.cuh"

namespace moefuse::cuda {

// One warp's unit of work: one token's outputs from one down block.
class CombineUnit {
 public:
  MOEFUSE_INLINE void load(const ExpertsParams& params, const BlockState& state, int unit) {
    token_ = unit / kDownBlocks;
    block_ = unit % kDownBlocks;
    const bool is_local = is_self_routed(params);
    const int my_slot = token_ * kTopK + min(lane_index(), kTopK - 1);
    weight_ = is_local ? state.routing_weights[my_slot] : params.workspace.weights[my_slot];
    if constexpr (!kRouting.from_logits) {
      const int id = is_local ? state.ids[my_slot] : params.workspace.ids[my_slot];
      used_ = __ballot_sync(kAllLanes, id != kSkipped);
    }
    const auto piece = [&](int bank, int slot) {
      return __ldcs(output_pieces(params, bank, slot, block_) + lane_index());
    };
#pragma unroll
    for (int choice = 0; choice < kTopK; ++choice) {
      if (is_used(choice)) pieces_[choice] = piece(kRoutedBank, token_ * kTopK + choice);
    }
    if constexpr (kHasShared) shared_piece_ = piece(kSharedBank, token_);
  }

  MOEFUSE_INLINE void finish(const ExpertsParams& params) const {
    float even[4] = {};
    float odd[4] = {};
    const auto add = [&](uint4 piece, float weight) {
      const uint32_t pairs[4] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 values = widen_pair(pairs[i], Element::kBF16);
        even[i] = fmaf(weight, values.x, even[i]);
        odd[i] = fmaf(weight, values.y, odd[i]);
      }
    };
#pragma unroll
    for (int choice = 0; choice < kTopK; ++choice) {
      const float weight = __shfl_sync(kAllLanes, weight_, choice);
      if (is_used(choice)) add(pieces_[choice], weight);
    }
    if constexpr (kHasShared) add(shared_piece_, 1.0F);

    // Lane q of a quad takes pair q from all four lanes, which makes eight adjacent columns.
    transpose_in_quad(even);
    transpose_in_quad(odd);
    const int column = block_ * kTileWeightRows + lane_in_quad() / 2 * kBlock + quad_index() * 16 +
                       lane_in_quad() % 2 * 8;
    if (column >= kHidden) return;
    store_eight(params.out, token_, column,
                {even[0], odd[0], even[1], odd[1], even[2], odd[2], even[3], odd[3]},
                params.out_is_aligned);
  }

 private:
  MOEFUSE_INLINE bool is_used(int choice) const { return (used_ >> choice) % 2 != 0; }

  int token_;
  int block_;
  uint32_t used_ = kAllLanes;
  // Lane j has choice j's.
  float weight_;
  uint4 pieces_[kTopK];
  uint4 shared_piece_;
};

// Units are dealt out by block number. That is safe for a block that starts late, since no block
// waits for another's combine.
MOEFUSE_INLINE void combine(const ExpertsParams& params, const BlockState& state) {
  // About 16 loads in flight for each thread fill the memory bus.
  constexpr int kAtOnce = smaller(ceil_div(16, kTopK), 4);
  const int units = params.tokens * kDownBlocks;
  const int stride = gridDim.x * kMathWarps;
  if (blockIdx.x * kMathWarps >= units) return;

  // Acquires every block's outputs, and the barrier passes that on to the other warps.
  if (threadIdx.x == 0) wait_for_count(params.workspace.finished_down, state.down_items);
  sync_math_warps();

#pragma unroll 1
  for (int first = blockIdx.x * kMathWarps + warp_index(); first < units;
       first += kAtOnce * stride) {
    CombineUnit batch[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * stride < units) batch[i].load(params, state, first + i * stride);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * stride < units) batch[i].finish(params);
    }
  }
}

}  // namespace moefuse::cuda
