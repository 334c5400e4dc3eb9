// The router GEMM on Hopper.
#pragma once

#include "cuda/kernels/ptx/tma.cuh"
#include "cuda/kernels/ptx/wgmma.cuh"
#include "cuda/kernels/routing/mma_logits.cuh"

namespace moefuse::cuda {

struct LogitsBarriers {
  static constexpr int kMostStages = 8;

  MOEFUSE_INLINE void init(const LayerParams& params) {
    if (!is_on_wgmma(params.logits_method)) return;
    const int warps = tile_of(params.logits_method).tokens / kWarpRows;
    for (Barrier& barrier : full) barrier.init(1);
    for (Barrier& barrier : empty) barrier.init(warps);
  }

  Barrier full[kMostStages];
  Barrier empty[kMostStages];
};

// For many BF16 tokens. The weight warp loads, and one or two warpgroups multiply.
template <LogitsMethod kMethod, typename Memory>
class WgmmaLogits {
 public:
  // The ring's barriers keep their phases from the `earlier` tiles of this block.
  MOEFUSE_INLINE WgmmaLogits(const LayerParams& params, Memory& memory, LogitsBarriers& barriers,
                             int tile, uint32_t earlier)
      : params_(params),
        memory_(memory),
        barriers_(barriers),
        first_token_(tile / kExpertTiles * kTokens),
        first_expert_(tile % kExpertTiles * kTileExperts),
        first_step_(earlier * kGroups) {}

  MOEFUSE_INLINE void compute() const {
    const int warp = warp_index();
    if (warp < kTokens / kWarpRows) {
      multiply(warp);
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
  // A stage is one group of 128 values deep, which in BF16 takes two rows of 128 bytes.
  static constexpr int kParts = 2;

  struct Operands {
    SwizzledRows<kTokens> inputs[kParts];
    SwizzledRows<kTileExperts> weights[kParts];
  };
  static constexpr uint32_t kRing = sizeof(Memory) / sizeof(Operands);
  static_assert(kRing <= LogitsBarriers::kMostStages);

  MOEFUSE_INLINE const Operands& operands(uint32_t step) const {
    return reinterpret_cast<const Operands*>(&memory_)[step % kRing];
  }

  MOEFUSE_INLINE void load() const {
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) {
      const uint32_t step = first_step_ + group;
      barriers_.empty[step % kRing].wait(step / kRing - 1);
      if (!is_elected_lane()) continue;
      Barrier& full = barriers_.full[step % kRing];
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

  MOEFUSE_INLINE void multiply(int warp) const {
    const int first_row = warp / kWarpgroupWarps * kWarpgroupRows;
    Fragment<kTileExperts> logits = {};
    Fragment<kTileExperts> run = {};
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) {
      const uint32_t step = first_step_ + group;
      barriers_.full[step % kRing].wait(step / kRing);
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
      barriers_.empty[step % kRing].arrive_as_warp();
      if ((group + 1) % kGroupsPerRun == 0 || group + 1 == kGroups) {
#pragma unroll
        for (int i = 0; i < kTileExperts / 2; ++i) logits.values[i] += run.values[i];
      }
    }
    const int first_column = opaque(first_expert_ + fragment_column(0, 0));
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int token = first_token_ + warp * kWarpRows + fragment_row(lower, lane_index());
      if (token >= params_.tokens) break;
#pragma unroll
      for (int i = 0; i < kTileExperts / 4; ++i) {
        const int expert = first_column + i / 2 * 8 + i % 2;
        if (kNumExperts % kTileExperts != 0 && expert >= kNumExperts) continue;
        store_logit(params_, token, expert, logits.at(lower, i / 2, i % 2));
      }
    }
  }

  const LayerParams& params_;
  Memory& memory_;
  LogitsBarriers& barriers_;
  int first_token_;
  int first_expert_;
  uint32_t first_step_;
};

// For all the block's threads. `earlier` counts the tiles that this block has computed.
template <typename Memory>
MOEFUSE_INLINE void compute_logits(const LayerParams& params, Memory& memory,
                                   LogitsBarriers& barriers, int tile, uint32_t earlier) {
  using enum LogitsMethod;
  if (params.logits_method == kSmallMma) {
    MmaLogits<kSmallMma, Memory>(params, tile).compute(memory);
  } else if constexpr (!kInput.is_aligned_bf16()) {
    MmaLogits<kLargeMma, Memory>(params, tile).compute(memory);
  } else if (params.logits_method == kSmallWgmma) {
    WgmmaLogits<kSmallWgmma, Memory>(params, memory, barriers, tile, earlier).compute();
  } else {
    WgmmaLogits<kLargeWgmma, Memory>(params, memory, barriers, tile, earlier).compute();
  }
}

}  // namespace moefuse::cuda
