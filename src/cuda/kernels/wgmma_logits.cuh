// The router GEMM for many BF16 tokens. When its blocks fill the card they also quantise x while
// that is in shared memory, so x leaves global memory once. Needs `kInput`.
#pragma once

#include "cuda/kernels/mma_logits.cuh"
#include "cuda/kernels/quantize.cuh"
#include "cuda/kernels/wgmma.cuh"

namespace moefuse::cuda {

template <LogitsTiling kTiling>
class WgmmaLogits {
 public:
  static constexpr int kTokens = kTiling.tokens;
  static constexpr int kExperts = kTiling.experts;
  // A stage is one group of 128 values deep, which in BF16 takes two tiles.
  static constexpr int kParts = 2;
  static constexpr int kStageBytes = kParts * sizeof(SwizzledTile<kTokens + kExperts>);
  static constexpr int kStages = kTiling.shared_bytes / kStageBytes;

  struct Shared {
    SwizzledTile<kTokens> inputs[kStages][kParts];
    SwizzledTile<kExperts> weights[kStages][kParts];
    Barrier full[kStages];
  };
  static_assert(sizeof(Shared) <= kTiling.shared_bytes);
  static_assert(kTiling.warps * kWarpRows == kTokens);

  MOEFUSE_INLINE WgmmaLogits(const BoxedPrepareParams& params, Shared& shared)
      : params_(params), shared_(shared) {
    if (threadIdx.x == 0) {
      for (Barrier& barrier : shared.full) barrier.init(1);
      prefetch_map(params.x);
      prefetch_map(params.router_weight);
      fence_async_proxy();  // The barriers exist before the first box lands on them.
    }
    __syncthreads();
  }

  MOEFUSE_INLINE void compute() const {
    const bool quantizes = params_.common.logits_blocks == gridDim.x;
    for (int group = 0; group < kStages; ++group) start_loading(group);
    Fragment<kExperts> logits = {};
    Fragment<kExperts> run = {};
    for (int group = 0; group < kGroups; ++group) {
      shared_.full[group % kStages].wait(group / kStages);
      start_products(run, group);
      // Blocks that share these tokens take turns.
      if (quantizes && group % kExpertTiles == expert_tile()) quantize(group);
      wait_for_products();
      run.pin();
      __syncthreads();  // Every warp has finished with the stage.
      start_loading(group + kStages);
      if ((group + 1) % kGroupsPerRun == 0 || group + 1 == kGroups) {
#pragma unroll
        for (int i = 0; i < kExperts / 2; ++i) logits.values[i] += run.values[i];
      }
    }
    store(logits);
  }

 private:
  static constexpr int kGroups = ceil_div(kInput.hidden, kBlock);
  static constexpr int kGroupsPerRun = kLogitsRun / kBlock;
  static constexpr int kExpertTiles = ceil_div(larger(kInput.num_logits, 1), kExperts);

  static MOEFUSE_INLINE int expert_tile() { return blockIdx.x % kExpertTiles; }
  static MOEFUSE_INLINE int first_token() { return blockIdx.x / kExpertTiles * kTokens; }

  MOEFUSE_INLINE void start_loading(int group) const {
    if (threadIdx.x != 0 || group >= kGroups) return;
    const int stage = group % kStages;
    Barrier& full = shared_.full[stage];
    full.arrive_expecting(kStageBytes);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int byte = (group * kParts + part) * SwizzledTile<kTokens>::kRowBytes;
      load_box(shared_.inputs[stage][part], params_.x, {byte, first_token(), 0}, full,
               CachePolicy::normal());
      load_box(shared_.weights[stage][part], params_.router_weight,
               {byte, expert_tile() * kExperts, 0}, full, CachePolicy::normal());
    }
  }

  MOEFUSE_INLINE void start_products(Fragment<kExperts>& run, int group) const {
    const int first_row = warp_index() / kWarpgroupWarps * kWarpgroupRows;
    begin_products();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const SharedOperand inputs(shared_.inputs[group % kStages][part], first_row);
      const SharedOperand weights(shared_.weights[group % kStages][part]);
#pragma unroll
      for (int step = 0; step < kStepsPerTile; ++step) {
        wgmma_bf16(run, inputs.step(step), weights.step(step),
                   part > 0 || step > 0 || group % kGroupsPerRun > 0);
      }
    }
    commit_products();
  }

  MOEFUSE_INLINE void quantize(int group) const {
    constexpr int kRowsAtOnce = kTiling.warps * kWarpSize / kLanesPerGroup;
    const int eighth = threadIdx.x % kLanesPerGroup;
    SwizzledTile<kTokens>& tile = shared_.inputs[group % kStages][eighth / 4];
#pragma unroll
    for (int first_row = 0; first_row < kTokens; first_row += kRowsAtOnce) {
      const int row = first_row + threadIdx.x / kLanesPerGroup;
      const uint4 low = tile.piece(row, eighth % 4 * 2);
      const uint4 high = tile.piece(row, eighth % 4 * 2 + 1);
      const Packed<Element::kBF16, kValuesPerLane> values = {
          {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
      const int token = first_token() + row;
      quantize_group(values, place_of(params_.common.workspace.input, kInput.hidden, token, group),
                     token < params_.common.tokens);
    }
  }

  MOEFUSE_INLINE void store(Fragment<kExperts>& logits) const {
#pragma unroll
    for (int octet = 0; octet < logits.kOctets; ++octet) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        store_logit(params_.common, first_token() + fragment_row(i / 2),
                    expert_tile() * kExperts + fragment_column(octet, i % 2),
                    logits.at(i / 2, octet, i % 2));
      }
    }
  }

  const BoxedPrepareParams& params_;
  Shared& shared_;
};

}  // namespace moefuse::cuda
