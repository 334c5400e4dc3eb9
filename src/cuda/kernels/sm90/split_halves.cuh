// FP8 and BF16 gate/up tiles that a pair splits, where they are too few to keep the memory busy.
//
// In FP8 a group of the intermediate shares a scale, so one block must see all of it. The first
// block multiplies the gate, and the second hands it the sums of the up rows.
#pragma once

#include "cuda/kernels/sm90/multiply_fp8.cuh"

namespace moefuse::cuda {

using HalfSums = Fragment<kMaxNarrowTokens>;

MOEFUSE_INLINE void multiply_fp8_half(HalfSums& sums, StageReader& stage, int steps) {
  const int first_row = warpgroup_row();
#pragma unroll 1
  for (; steps > 0; steps -= 2, stage.advance(2)) {
    stage.wait();
    HalfSums products[2];
    HalfSums scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      start_fp8_step(products[i], {stage.current().weights[i], first_row},
                     {stage.current().tokens, i * kMaxNarrowTokens});
      scales[i].for_each([&](float& scale, int, int octet, int odd) {
        scale = stage.weight_scale(i) * stage.token_scale(fragment_column(octet, odd), i);
      });
    }
    wait_for_products();
    stage.release();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i >= steps) break;
      add_scaled(sums, products[i],
                 [&](int lower, int octet, int odd) { return scales[i].at(lower, octet, odd); });
    }
  }
}

MOEFUSE_INLINE void multiply_bf16_half(HalfSums& sums, StageReader& stage, int steps) {
  const int first_row = warpgroup_row();
  sums.pin();
#pragma unroll 1
  for (; steps > 0; steps -= 2, stage.advance()) {
    stage.wait();
#pragma unroll 1
    for (int i = 0; i < steps_in_stage<OneHalf>(steps, 2); ++i) {
      begin_products();
      add_bf16_step(sums, {stage.current().weights[i], first_row},
                    {stage.current().tokens, i * kMaxNarrowTokens});
      commit_products();
      wait_for_products();
    }
    stage.release();
  }
  sums.pin();
}

// Carries each math thread's sums to its twin in the first block, through that block's relay.
class Handover {
 public:
  MOEFUSE_INLINE void init() {
    invited_.init(kMathWarps);
    delivered_.init(kMathWarps);
  }

  // The warp has no more use for what its relay holds.
  MOEFUSE_INLINE void invite() {
    __syncwarp();
    if (lane_index() != 0) return;
    delivered_.arrive_expecting(kWarpSize * sizeof(HalfSums));
    invited_.arrive_in_block(1);
  }

  MOEFUSE_INLINE void send(const HalfSums& sums, Relay& relay, uint32_t number) {
    invited_.wait(number);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      store_in_block(0, place(relay, i), &sums.values[4 * i], delivered_);
    }
  }

  MOEFUSE_INLINE HalfSums receive(Relay& relay, uint32_t number) {
    delivered_.wait(number);
    HalfSums sums;
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) sums.values[i] = place(relay, i / 4)[i % 4];
    return sums;
  }

 private:
  static constexpr int kVectors = sizeof(HalfSums) / sizeof(uint4);
  static_assert(kMathThreads * sizeof(HalfSums) <= sizeof(Relay));

  static MOEFUSE_INLINE float* place(Relay& relay, int vector) {
    return &relay[0][0] + 4 * (vector * kMathThreads + thread_index());
  }

  Barrier invited_;
  Barrier delivered_;
};

}  // namespace moefuse::cuda
