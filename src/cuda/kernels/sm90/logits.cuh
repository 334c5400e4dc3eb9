// The router GEMM for many BF16 tokens. The weight warp loads, and one or two warpgroups multiply.
#pragma once

#include "cuda/kernels/routing/mma_logits.cuh"

namespace moefuse::cuda {

template <LogitsMethod kMethod>
class WgmmaLogits {
 public:
  // The ring's barriers keep their phases from the `earlier` tiles of this block.
  MOEFUSE_INLINE WgmmaLogits(const LayerParams& params, BlockState& state, int tile,
                             uint32_t earlier)
      : params_(params),
        state_(state),
        first_token_(tile / kExpertTiles * kTokens),
        first_expert_(tile % kExpertTiles * kTileExperts),
        first_step_(earlier * kGroups) {}

  MOEFUSE_INLINE void compute() const {
    const int warp = warp_index();
    if (warp < kTokens / kWarpRows) {
      multiply(warp / kWarpgroupWarps * kWarpgroupRows);
    } else if (warp == kWeightWarp) {
      load();
    }
  }

 private:
  static constexpr int kTokens = tile_of(kMethod).tokens;
  static constexpr int kTileExperts = tile_of(kMethod).experts;
  static constexpr int kExpertTiles = ceil_div(kNumExperts, kTileExperts);
  static constexpr int kGroups = ceil_div(kInput.router_width, kGroupValues);
  static constexpr int kGroupsPerRun = kLogitsRun / kGroupValues;
  // A stage is one group of 128 values deep, which in BF16 takes two tiles.
  static constexpr int kParts = 2;

  struct Operands {
    SwizzledRows<kTokens> inputs[kParts];
    SwizzledRows<kTileExperts> weights[kParts];
  };
  static constexpr uint32_t kRing = sizeof(BlockState::stages) / sizeof(Operands);
  static_assert(kRing <= kMaxLogitsStages);

  MOEFUSE_INLINE const Operands& operands(uint32_t step) const {
    return reinterpret_cast<const Operands*>(state_.stages)[step % kRing];
  }

  MOEFUSE_INLINE void load() const {
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) {
      const uint32_t step = first_step_ + group;
      state_.logits_empty[step % kRing].wait(step / kRing - 1);
      if (!is_elected_lane()) continue;
      Barrier& full = state_.logits_full[step % kRing];
      full.arrive_expecting(sizeof(Operands));
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int byte = (group * kParts + part) * SwizzledRows<kTokens>::kRowBytes;
        load_box(shared_address(&operands(step).inputs[part]), params_.router_input_map,
                 {byte, first_token_, 0}, full, CachePolicy::normal());
        load_box(shared_address(&operands(step).weights[part]), params_.router_weight_map,
                 {byte, first_expert_, 0}, full, CachePolicy::normal());
      }
    }
  }

  MOEFUSE_INLINE void multiply(int first_row) const {
    Fragment<kTileExperts> logits = {};
    Fragment<kTileExperts> run = {};
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) {
      const uint32_t step = first_step_ + group;
      state_.logits_full[step % kRing].wait(step / kRing);
      begin_products();
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const SharedOperand inputs(operands(step).inputs[part], first_row);
        const SharedOperand weights(operands(step).weights[part]);
#pragma unroll
        for (int i = 0; i < kProductsInRow; ++i) {
          wgmma_bf16(run, inputs.descriptor(i), weights.descriptor(i),
                     part > 0 || i > 0 || group % kGroupsPerRun > 0);
        }
      }
      commit_products();
      wait_for_products();
      run.pin();
      state_.logits_empty[step % kRing].arrive_as_warp();
      if ((group + 1) % kGroupsPerRun == 0 || group + 1 == kGroups) {
#pragma unroll
        for (int i = 0; i < kTileExperts / 2; ++i) logits.values[i] += run.values[i];
      }
    }
    const int first_column = opaque(first_expert_ + fragment_column(0, 0));
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int token = first_token_ + fragment_row(lower);
      if (token >= params_.router_tokens) break;
#pragma unroll
      for (int i = 0; i < kTileExperts / 4; ++i) {
        const int expert = first_column + i / 2 * 8 + i % 2;
        if (kNumExperts % kTileExperts != 0 && expert >= kNumExperts) continue;
        store_logit(params_, token, expert, logits.at(lower, i / 2, i % 2));
      }
    }
  }

  const LayerParams& params_;
  BlockState& state_;
  int first_token_;
  int first_expert_;
  uint32_t first_step_;
};

}  // namespace moefuse::cuda
