// The router GEMM without wgmma.
#pragma once

#include "cuda/kernels/routing/mma_logits.cuh"

namespace moefuse::cuda {

// For many BF16 tokens. All the warps fill a ring of stages, and each multiplies a square of the
// tile.
template <typename Memory>
class RingLogits {
 public:
  MOEFUSE_INLINE RingLogits(const LayerParams& params, Memory& memory, int tile)
      : params_(params),
        ring_(reinterpret_cast<Operands*>(&memory)),
        first_token_(tile / kExpertTiles * kTokens),
        first_expert_(tile % kExpertTiles * kTileExperts) {}

  MOEFUSE_INLINE void compute() const {
#pragma unroll 1
    for (int step = 0; step < kRing - 1; ++step) load(step);
    Square logits = {};
#pragma unroll 1
    for (int first = 0; first < kSteps; first += kStepsPerRun) {
      Square run = {};
#pragma unroll 1
      for (int step = first; step < min(first + kStepsPerRun, kSteps); ++step) {
        wait_for_copy_groups<kRing - 2>();
        __syncthreads();  // This step's rows are complete, and the last one's have been read.
        load(step + kRing - 1);
        multiply(run, ring_[step % kRing]);
      }
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        logits[i].for_each([&](float& sum, int lower, int octet, int odd) {
          sum += run[i].at(lower, octet, odd);
        });
      }
    }
    store(logits);
  }

 private:
  static constexpr int kTokens = tile_of(LogitsMethod::kRingMma).tokens;
  static constexpr int kTileExperts = tile_of(LogitsMethod::kRingMma).experts;
  static constexpr int kExpertTiles = ceil_div(kNumExperts, kTileExperts);
  static constexpr int kStepDepth = kProductsInRow * kMmaDepth;
  static constexpr int kSteps = ceil_div(kInput.router_width, kStepDepth);
  static constexpr int kStepsPerRun = kLogitsRun / kStepDepth;

  static constexpr int kSide = 32;
  static constexpr int kStrips = kSide / kMmaTokens;
  static constexpr int kWarpsAcross = kTileExperts / kSide;
  static_assert(kTokens / kSide * kWarpsAcross == kLayerWarps);
  using Square = Fragment<kSide>[kStrips];

  struct Operands {
    SwizzledRows<kTokens> inputs;
    SwizzledRows<kTileExperts> weights;
  };
  static constexpr int kRing = sizeof(Memory) / sizeof(Operands);
  static_assert(kRing >= 2);

  static MOEFUSE_INLINE int warp_token() { return warp_index() / kWarpsAcross * kSide; }
  static MOEFUSE_INLINE int warp_expert() { return warp_index() % kWarpsAcross * kSide; }

  // Eight threads to a row. What lies outside the matrix is zeros.
  template <int kRows>
  static MOEFUSE_INLINE void copy(SwizzledRows<kRows>& rows, const Matrix& matrix, int first_row,
                                  int end_row, int step) {
    constexpr int kVectors = SwizzledRows<kRows>::kVectorsPerRow;
    const int vector = threadIdx.x % kVectors;
    const int column = step * kStepDepth + vector * (kStepDepth / kVectors);
#pragma unroll
    for (int round = 0; round < kRows; round += kLayerThreads / kVectors) {
      const int row = round + threadIdx.x / kVectors;
      if (row >= kRows) break;
      copy_vector_async<2>(shared_address(&rows.vector(row, vector)),
                           address_of(matrix, DType::kBF16, first_row + row, column),
                           first_row + row < end_row && column < kInput.router_width);
    }
  }

  // Past the last step its group is empty, so that the count of groups in flight still holds.
  MOEFUSE_INLINE void load(int step) const {
    if (step < kSteps) {
      Operands& stage = ring_[step % kRing];
      copy(stage.inputs, params_.router_input, first_token_, params_.tokens, step);
      copy(stage.weights, params_.router_weight, first_expert_, kNumExperts, step);
    }
    end_copy_group();
  }

  static MOEFUSE_INLINE void multiply(Square& sums, const Operands& stage) {
    const LanePlace a = place_in_a(lane_index());
    const LanePlace b = place_in_b(lane_index());
    const uint32_t token = warp_token() + a.row;
    const uint32_t expert = warp_expert() + b.row;
#pragma unroll
    for (int product = 0; product < kProductsInRow; ++product) {
      RegisterOperand inputs[kStrips];
      RegisterOperand weights[kStrips];
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
        inputs[i] = load_operand(
            shared_address(&stage.inputs.vector(token + 16 * i, 2 * product + a.vector)));
        weights[i] = load_operand(
            shared_address(&stage.weights.vector(expert + 16 * i, 2 * product + b.vector)));
      }
#pragma unroll
      for (int i = 0; i < kStrips; ++i) {
#pragma unroll
        for (int octet = 0; octet < kSide / 8; ++octet) {
          const uint32_t* const words = &weights[octet / 2].words[octet % 2 * 2];
          mma_bf16(&sums[i].at(0, octet, 0), inputs[i], words[0], words[1]);
        }
      }
    }
  }

  MOEFUSE_INLINE void store(Square& logits) const {
    const int first_token = first_token_ + warp_token() + quad_index();
    const int first_expert = first_expert_ + warp_expert() + fragment_column(0, 0);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      logits[i].for_each([&](float sum, int lower, int octet, int odd) {
        const int token = first_token + kMmaTokens * i + 8 * lower;
        const int expert = first_expert + 8 * octet + odd;
        if (token < params_.tokens && expert < kNumExperts)
          store_logit(params_, token, expert, sum);
      });
    }
  }

  const LayerParams& params_;
  Operands* ring_;
  int first_token_;
  int first_expert_;
};

// For all the block's threads.
template <typename Memory>
MOEFUSE_INLINE void compute_logits(const LayerParams& params, Memory& memory, int tile) {
  using enum LogitsMethod;
  if constexpr (kInput.is_aligned_bf16()) {
    if (params.logits_method == kRingMma) return RingLogits<Memory>(params, memory, tile).compute();
  }
  if (params.logits_method == kSmallMma) {
    MmaLogits<kSmallMma, Memory>(params, tile).compute(memory);
  } else {
    MmaLogits<kLargeMma, Memory>(params, tile).compute(memory);
  }
}

}  // namespace moefuse::cuda
