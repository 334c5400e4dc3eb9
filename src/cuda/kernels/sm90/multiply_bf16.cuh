// The main loops for BF16 tokens, with weights of any format as the register operand.
//
// The tensor cores keep the sums, and add the products in order of depth at every width.
#pragma once

#include "cuda/kernels/tiles/operands.cuh"

namespace moefuse::cuda {

// One step of a narrow tile, for its first `kOctets` octets of tokens.
template <int kOctets, typename F, typename Decoder, bool kSplit>
MOEFUSE_INLINE void add_step(WeightRowSums<kMaxNarrowTokens, kSplit>& sums, const Decoder& decoder,
                             const Stage& stage, TokenRows<F> rows, int step_in_stage) {
  // A load brings both words of B for both octets.
  const uint32_t token = lane_index() / 16 * 8 + lane_index() % 8;
  const uint32_t second = lane_index() / 8 % 2;
#pragma unroll
  for (int index = 0; index < F::kStepDepth / kChunkDepth; ++index) {
    const Chunk chunk = decoder.decode(stage, index);
#pragma unroll
    for (int i = 0; i < kChunkProducts; ++i) {
      const int product = index * kChunkProducts + i;
      const uint4& piece = stage.tiles[0].piece(token, product % kStepsPerTile * 2 + second);
      const RegisterOperand b = load_operand(shared_address(&piece) +
                                             rows.offset(step_in_stage, product / kStepsPerTile));
#pragma unroll
      for (int n = 0; n < kOctets * kHalves; n += kSplit ? 2 : 1) {
        mma_bf16(&sums.halves[n % 2].at(0, n / 2, 0), chunk.operands[n % 2][i], b.words[n / 2 * 2],
                 b.words[n / 2 * 2 + 1]);
      }
    }
  }
}

// For few tokens, where the decoding sets the pace. On mma no warp waits for another.
template <typename F, int kOctets, typename Decoder, bool kSplit>
MOEFUSE_INLINE void multiply_on_mma(WeightRowSums<kMaxNarrowTokens, kSplit>& sums, Decoder decoder,
                                    StageReader& stage, int steps, int per_stage) {
  const TokenRows<F> rows(per_stage);
#pragma unroll 1
  for (; steps > 0; steps -= per_stage, stage.advance()) {
    decoder.prepare(per_stage);
    stage.wait_without_wgmma();
#pragma unroll 1
    for (int i = 0; i < steps_in_stage<F>(steps, per_stage); ++i) {
      decoder.load(stage.operands(), i);
      add_step<kOctets>(sums, decoder, stage.operands(), rows, i);
    }
    stage.release();
  }
  if constexpr (kSplit) {
    // The one operand's upper rows were the first half's, and its lower rows the second's.
    Fragment<kMaxNarrowTokens> both = sums.halves[0];
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      sums.halves[half].for_each(
          [&](float& sum, int, int octet, int odd) { sum = both.at(half, octet, odd); });
    }
  }
}

// Each chunk is decoded while the one before it is multiplied. While a warpgroup waits for its
// step's last products, the other has the tensor cores.
template <typename F, typename Decoder, int kTokens>
MOEFUSE_INLINE void multiply_on_wgmma(WeightRowSums<kTokens>& sums, Decoder decoder,
                                      StageReader& stage, int steps) {
  constexpr int kChunks = F::kStepDepth / kChunkDepth;
#pragma unroll
  for (auto& half : sums.halves) half.pin();
#pragma unroll 1
  for (; steps > 0; --steps, stage.advance()) {
    decoder.prepare(1);
    stage.wait();
    decoder.load(stage.operands(), 0);
#pragma unroll
    for (int index = 0; index < kChunks; ++index) {
      // The chunk before the last gives up its registers.
      if (index >= 2) wait_for_products<1>();
      Chunk chunk = decoder.decode(stage.operands(), index);
#pragma unroll
      for (int i = 0; i < kHalves * kChunkProducts; ++i) chunk.operands[i % 2][i / 2].pin();
      begin_products();
#pragma unroll
      for (int i = 0; i < kChunkProducts; ++i) {
        const int product = index * kChunkProducts + i;
        const SharedOperand tokens(stage.operands().template tokens<F>(product / kStepsPerTile));
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          wgmma_bf16(sums.halves[half], chunk.operands[half][i],
                     tokens.step(product % kStepsPerTile));
        }
      }
      commit_products();
    }
    wait_for_products();
    stage.release();
  }
#pragma unroll
  for (auto& half : sums.halves) half.pin();
}

template <typename F, int kTokens, bool kSplit>
MOEFUSE_INLINE void multiply_bf16(WeightRowSums<kTokens, kSplit>& sums, const LayerParams& params,
                                  StageReader& stage, const Tile& tile, int steps) {
  constexpr bool kRagged = (kHidden | kExperts.routed.width | kExperts.shared.width) % kBlock != 0;
  const int per_stage = uniform(F::steps_per_stage(tile));
  if (kRagged && uniform(F::first_row(tile, 0) + warpgroup_row() >= tile.weight_rows())) {
    // The warpgroup's rows all lie past the end, so it leaves the schedulers to the other.
    for (; steps > 0; steps -= per_stage, stage.advance()) {
      stage.wait_without_wgmma();
      stage.release();
    }
    return;
  }
  const auto decoder = [&] {
    if constexpr (F::kIsPacked) {
      constexpr int kMostSteps = kTokens == kMaxNarrowTokens ? 2 : 1;
      return PackedDecoder<F, kSplit, kMostSteps>(params, tile);
    } else {
      return WideDecoder<F>(tile);
    }
  }();
  if constexpr (kTokens > kMaxNarrowTokens) {
    multiply_on_wgmma<F>(sums, decoder, stage, steps);
  } else if (F::kIsPacked && uniform(tile.tokens) <= 8) {
    multiply_on_mma<F, 1>(sums, decoder, stage, steps, per_stage);
  } else {
    multiply_on_mma<F, 2>(sums, decoder, stage, steps, per_stage);
  }
#pragma unroll
  for (auto& half : sums.halves) {
    half.for_each([&](float& sum, int, int, int) { sum *= decoder.kGain; });
  }
}

}  // namespace moefuse::cuda
