// The router GEMM for few tokens, and for any input format. Needs `kInput`.
//
// A block's warps each take a run of the depth, straight from global memory, so that a single
// token still has the whole weight in flight at once.
#pragma once

#include "cuda/kernels/copy.cuh"
#include "cuda/kernels/numbers.cuh"
#include "cuda/kernels/warp.cuh"

namespace moefuse::cuda {

constexpr int kMmaTokens = 16;
constexpr int kMmaExperts = 8;
constexpr int kMmaDepth = 16;

// Four values, each as an exact sum of BF16 terms. Products of terms are exact in FP32, so the
// tensor cores give FP32 logits from any of the formats.
template <Element kElement>
struct Bf16Terms {
  static constexpr int kCount = kElement == Element::kBF16 ? 1 : kElement == Element::kF16 ? 2 : 3;

  Bf16Terms() = default;

  MOEFUSE_INLINE explicit Bf16Terms(const Packed<kElement, 4>& values) {
    if constexpr (kElement == Element::kBF16) {
      terms[0] = {values.words[0], values.words[1]};
      return;
    }
    float rest[4] = {values[0], values[1], values[2], values[3]};
    const auto high_halves = [&](int i) {
      return __byte_perm(__float_as_uint(rest[i]), __float_as_uint(rest[i + 1]), 0x7632);
    };
#pragma unroll
    for (uint2& term : terms) {
      term = {high_halves(0), high_halves(2)};
#pragma unroll
      for (float& value : rest) value -= __uint_as_float(__float_as_uint(value) & 0xFFFF0000U);
    }
  }

  uint2 terms[kCount];
};

using InputTerms = Bf16Terms<kInput.x>;
using WeightTerms = Bf16Terms<kInput.router_weight>;

// A lane passes four adjacent values where the instruction expects two pairs. Both operands are
// reordered alike, and the order of the 16 products does not change their sum.
MOEFUSE_INLINE void add_products(float (&sums)[4], const InputTerms (&tokens)[2],
                                 const WeightTerms& weights) {
#pragma unroll
  for (int i = 0; i < InputTerms::kCount; ++i) {
    const uint2 upper = tokens[0].terms[i];
    const uint2 lower = tokens[1].terms[i];
#pragma unroll
    for (const uint2 weight : weights.terms) {
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
          " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(weight.x), "r"(weight.y));
    }
  }
}

MOEFUSE_INLINE void store_logit(const PrepareParams& params, int token, int expert, float sum) {
  if (token >= params.tokens || expert >= kInput.num_logits) return;
  if (params.logit_bias.data != nullptr) sum += load_float(params.logit_bias, 0, expert);
  params.workspace.logits[token * kInput.num_logits + expert] = sum;
}

template <int kTokens, int kExperts, int kWarps>
class MmaLogits {
 public:
  MOEFUSE_INLINE explicit MmaLogits(const PrepareParams& params)
      : params_(params),
        first_token_(blockIdx.x / kExpertTiles * kTokens),
        first_expert_(blockIdx.x % kExpertTiles * kExperts) {}

  MOEFUSE_INLINE void prefetch_weights() const {
    constexpr int kLineValues = 128 / bytes_of(kInput.router_weight);
    constexpr int kRowLines = ceil_div(kInput.hidden, kLineValues);
    if (first_token_ > 0) return;
    for (int line = threadIdx.x; line < kExperts * kRowLines; line += kThreads) {
      prefetch_line(weight_address(line / kRowLines, line % kRowLines * kLineValues));
    }
  }

  MOEFUSE_INLINE void compute() const {
    __shared__ RunSums run_sums[kWarps];
    float logits[kLogitsPerThread] = {};
    const int warp = warp_index();
    for (int first_run = 0; first_run < kRuns; first_run += kWarps) {
      if (first_run + warp < kRuns) multiply_run(first_run + warp, run_sums[warp]);
      __syncthreads();
      for_my_logits([&](int i, int token, int expert) {
#pragma unroll
        for (int run = 0; run < kWarps; ++run) {
          if (first_run + run < kRuns) logits[i] += run_sums[run][token][expert];
        }
      });
      __syncthreads();
    }
    for_my_logits([&](int i, int token, int expert) {
      store_logit(params_, first_token_ + token, first_expert_ + expert, logits[i]);
    });
  }

 private:
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kExpertTiles = ceil_div(larger(kInput.num_logits, 1), kExperts);
  static constexpr int kRuns = ceil_div(kInput.hidden, kLogitsRun);
  static constexpr int kLogitsPerThread = ceil_div(kTokens * kExperts, kThreads);
  static constexpr int kTokenOctets = kTokens / 8;
  static constexpr int kExpertOctets = kExperts / kMmaExperts;
  // Steps whose loads are all issued before the first is used: as many as fit 128 registers.
  static constexpr int kBatch =
      kLogitsRun / kMmaDepth / (kTokens * kExperts > 256 ? 4 : 1) /
      (kInput.aligned && InputTerms::kCount * WeightTerms::kCount == 1 ? 1 : 4);

  using RunSums = float[kTokens][kExperts];

  template <typename Visit>
  static MOEFUSE_INLINE void for_my_logits(Visit visit) {
#pragma unroll
    for (int i = 0; i < kLogitsPerThread; ++i) {
      const int index = i * kThreads + threadIdx.x;
      if (index < kTokens * kExperts) visit(i, index / kExperts, index % kExperts);
    }
  }

  // Rows past the end repeat the last one, and their logits are never stored.
  MOEFUSE_INLINE const char* input_address(int token, int column) const {
    return address_of(params_.x, kInput.x, min(first_token_ + token, params_.tokens - 1), column);
  }

  MOEFUSE_INLINE const char* weight_address(int expert, int column) const {
    return address_of(params_.router_weight, kInput.router_weight,
                      min(first_expert_ + expert, kInput.num_logits - 1), column);
  }

  template <Element kElement>
  static MOEFUSE_INLINE Packed<kElement, 4> load(const char* row, int column) {
    if (kInput.hidden % kLogitsRun != 0 && column >= kInput.hidden) return {};
    return Packed<kElement, 4>::template load<kInput.aligned>(row + column * bytes_of(kElement));
  }

  MOEFUSE_INLINE void multiply_run(int run, RunSums& result) const {
    float sums[kTokens / kMmaTokens][kExpertOctets][4] = {};
#pragma unroll 1
    for (int start = 0; start < kLogitsRun; start += kBatch * kMmaDepth) {
      Packed<kInput.x, 4> inputs[kBatch][kTokenOctets];
      Packed<kInput.router_weight, 4> weights[kBatch][kExpertOctets];
#pragma unroll
      for (int step = 0; step < kBatch; ++step) {
        const int column = run * kLogitsRun + start + step * kMmaDepth + 4 * lane_in_quad();
#pragma unroll
        for (int n = 0; n < kExpertOctets; ++n) {
          weights[step][n] =
              load<kInput.router_weight>(weight_address(8 * n + quad_index(), 0), column);
        }
#pragma unroll
        for (int m = 0; m < kTokenOctets; ++m) {
          inputs[step][m] = load<kInput.x>(input_address(8 * m + quad_index(), 0), column);
        }
      }
#pragma unroll
      for (int step = 0; step < kBatch; ++step) {
#pragma unroll
        for (int m = 0; m < kTokens / kMmaTokens; ++m) {
          const InputTerms tokens[2] = {InputTerms(inputs[step][2 * m]),
                                        InputTerms(inputs[step][2 * m + 1])};
#pragma unroll
          for (int n = 0; n < kExpertOctets; ++n) {
            add_products(sums[m][n], tokens, WeightTerms(weights[step][n]));
          }
        }
      }
    }
#pragma unroll
    for (int m = 0; m < kTokenOctets; ++m) {
#pragma unroll
      for (int n = 0; n < kExpertOctets; ++n) {
        float* pair = &result[8 * m + quad_index()][8 * n + 2 * lane_in_quad()];
        pair[0] = sums[m / 2][n][2 * (m % 2)];
        pair[1] = sums[m / 2][n][2 * (m % 2) + 1];
      }
    }
  }

  const PrepareParams& params_;
  int first_token_;
  int first_expert_;
};

}  // namespace moefuse::cuda
