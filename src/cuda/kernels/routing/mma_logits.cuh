// The router GEMM for few tokens, and for any input format.
//
// A block's warps each take a run of the depth, so that a single token still has the whole weight
// in flight at once. A tile of fewer than eight experts gives the product's spare rows and columns
// to further runs, whose sums then lie along its diagonal.
#pragma once

#include "cuda/kernels/ptx/mma.cuh"
#include "cuda/kernels/routing/choose.cuh"

namespace moefuse::cuda {

constexpr int kMmaTokens = 16;
constexpr int kMmaExperts = 8;
constexpr int kMmaDepth = 16;

// Four values, each as an exact sum of BF16 terms. Products of terms are exact in FP32, so the
// tensor cores give FP32 logits from any of the formats.
template <DType kType>
struct Bf16Terms {
  static constexpr int kCount = kType == DType::kBF16 ? 1 : kType == DType::kF16 ? 2 : 3;

  MOEFUSE_INLINE explicit Bf16Terms(const Packed<kType, 4>& values) {
    if constexpr (kType == DType::kBF16) {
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

using InputTerms = Bf16Terms<kInput.router_input>;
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
      mma_bf16(sums, {upper.x, lower.x, upper.y, lower.y}, weight.x, weight.y);
    }
  }
}

MOEFUSE_INLINE void store_logit(const LayerParams& params, int token, int expert, float sum) {
  if constexpr (kInput.has_logit_bias) {
    sum += load_float(params.logit_bias, kInput.logit_bias, 0, expert);
  }
  (params.workspace.logits + token * kNumExperts)[expert] = sum;
}

// `Memory` is the type of the shared memory that it may use.
template <LogitsMethod kMethod, typename Memory>
class MmaLogits {
 public:
  MOEFUSE_INLINE MmaLogits(const LayerParams& params, int tile) : params_(params) {
    const int shift = __ffs(params.logits_tile_experts) - 1;
    const int expert_tiles = ((kNumExperts - 1) >> shift) + 1;
    side_shift_ = kMostRunsInWarp > 1 ? shift : 3;
    first_token_ = tile / expert_tiles * kTokens;
    first_expert_ = tile % expert_tiles << shift;
    last_expert_ = min(first_expert_ + params.logits_tile_experts, kNumExperts) - 1;
  }

  MOEFUSE_INLINE void compute(Memory& memory) const {
    auto* const staged = reinterpret_cast<StagedRows*>(&memory);
    auto* const run_sums = reinterpret_cast<RunSums*>(staged + kStagingWarps);
    float logits[kLogitsPerThread] = {};
#pragma unroll 1
    for (int first = 0; first < kRuns; first += kRunsAtOnce) {
      const int runs = min(kRuns - first, kRunsAtOnce);
      if (first > 0) __syncthreads();  // The last sums have been read.
#pragma unroll 1
      for (int run = warp_index() * runs_in_warp(); run < runs;
           run += kLayerWarps * runs_in_warp()) {
        const int own = run + (quad_index() >> side_shift_);
        StagedRows& rows = staged[warp_index()];
        if constexpr (kIsStaged) stage(first + run, rows);
        multiply_run(first + own, rows, run_sums[own]);
      }
      __syncthreads();
      for_my_logits([&](int i, int token, int expert) {
#pragma unroll 8
        for (int run = 0; run < runs; ++run) logits[i] += run_sums[run][token][expert];
      });
    }
    fence_async_proxy();  // The sums were ordinary writes, and boxes of weights land there next.
    for_my_logits([&](int i, int token, int expert) {
      store_logit(params_, first_token_ + token, first_expert_ + expert, logits[i]);
    });
  }

 private:
  static constexpr int kTokens = tile_of(kMethod).tokens;
  static constexpr int kTileExperts = tile_of(kMethod).experts;
  using RunSums = float[kTokens][kTileExperts];

  static constexpr int kRuns = ceil_div(kInput.router_width, kLogitsRun);
  static constexpr int kMostRunsInWarp =
      kTileExperts > kMmaExperts ? 1 : kMmaExperts / kFewestTileExperts;
  // The two octets of tokens, and the one of experts. The padding spreads the rows over the banks.
  using StagedRows = uint16_t[3][8][kLogitsRun + kMmaDepth];
  // Read in place, a row costs a request to L2 for each 32 bytes, and staged, for each line.
  static constexpr bool kIsStaged = kMethod == LogitsMethod::kSmallMma &&
                                    kInput.is_aligned_bf16() &&
                                    sizeof(Memory) >= (kLayerWarps + 1) * sizeof(StagedRows);
  static constexpr int kStagingWarps = kIsStaged ? kLayerWarps : 0;
  static constexpr int kRunsAtOnce = (sizeof(Memory) - kStagingWarps * sizeof(StagedRows)) /
                                     sizeof(RunSums) / kMostRunsInWarp * kMostRunsInWarp;
  static constexpr int kLogitsPerThread = ceil_div(kTokens * kTileExperts, kLayerThreads);
  static constexpr int kTokenOctets = kTokens / 8;
  static constexpr int kExpertOctets = kTileExperts / kMmaExperts;
  // Steps whose loads are all issued before the first is used: as many as fit 128 registers.
  static constexpr int kBatch =
      kLogitsRun / kMmaDepth / (kTokens * kTileExperts > 256 ? 4 : 1) /
      (kInput.aligned && InputTerms::kCount * WeightTerms::kCount == 1 ? 1 : 4);

  MOEFUSE_INLINE int runs_in_warp() const { return kMmaExperts >> side_shift_; }

  // The tile's token or expert that is number `index` in one of the product's octets.
  MOEFUSE_INLINE int in_tile(int octet, int index) const {
    return (octet << side_shift_) + index % (1U << side_shift_);
  }

  template <typename Visit>
  MOEFUSE_INLINE void for_my_logits(Visit visit) const {
    // Or what follows from it is kept through the large tiles, which have no register to spare.
    const int thread = opaque(threadIdx.x);
#pragma unroll
    for (int i = 0; i < kLogitsPerThread; ++i) {
      const int index = i * kLayerThreads + thread;
      const int token = index / kTileExperts;
      const int expert = index % kTileExperts;
      if (token < min(kTokens, params_.tokens - first_token_) &&
          first_expert_ + expert <= last_expert_) {
        visit(i, token, expert);
      }
    }
  }

  // Rows past the end repeat the last one, and their logits are never stored.
  MOEFUSE_INLINE const char* input_row(int token) const {
    return address_of(params_.router_input, kInput.router_input,
                      min(first_token_ + token, params_.tokens - 1), 0);
  }

  MOEFUSE_INLINE const char* weight_row(int expert) const {
    return address_of(params_.router_weight, kInput.router_weight,
                      min(first_expert_ + expert, last_expert_), 0);
  }

  static MOEFUSE_INLINE bool is_in_row(int column) {
    return kInput.router_width % (kMostRunsInWarp * kLogitsRun) == 0 ||
           column < kInput.router_width;
  }

  // Eight lanes to a row, for the warp's runs from `first_run` on.
  MOEFUSE_INLINE void stage(int first_run, StagedRows& rows) const {
    constexpr int kLineValues = kLineBytes / sizeof(uint16_t);
    const int in_run = lane_index() % 8 * (kLineValues / 8);
    __syncwarp();  // The last rows have been read.
#pragma unroll
    for (int first = 0; first < 8; first += kWarpSize / 8) {
      const int index = first + lane_index() / 8;
      const int column = (first_run + (index >> side_shift_)) * kLogitsRun + in_run;
      const auto copy = [&](int octet, const char* row) {
        const uint16_t* source = reinterpret_cast<const uint16_t*>(row) + column;
#pragma unroll
        for (int i = 0; i < kLogitsRun; i += kLineValues) {
          if (!is_in_row(column + i)) break;
          copy_vector_async(shared_address(&rows[octet][index][in_run + i]), source + i);
        }
      };
      copy(kTokenOctets, weight_row(in_tile(0, index)));
#pragma unroll
      for (int m = 0; m < kTokenOctets; ++m) {
        const int token = in_tile(m, index);
        if (first_token_ + token < params_.tokens) copy(m, input_row(token));
      }
    }
    wait_for_async_copies();
    __syncwarp();
  }

  // `column` is this lane's first in the batch.
  template <DType kType>
  static MOEFUSE_INLINE Packed<kType, 4> load(const char* row, const StagedRows& rows, int octet,
                                              int column, int step) {
    if (!is_in_row(column + step * kMmaDepth)) return {};
    const char* first =
        kIsStaged ? reinterpret_cast<const char*>(&rows[octet][quad_index()][4 * lane_in_quad()])
                  : row + column * bytes_of(kType);
    // The step's offset is added last, so that it becomes a part of the instruction.
    return Packed<kType, 4>::template load<kInput.aligned>(first +
                                                           step * kMmaDepth * bytes_of(kType));
  }

  MOEFUSE_INLINE void multiply_run(int run, const StagedRows& rows, RunSums& result) const {
    float sums[kTokens / kMmaTokens][kExpertOctets][4] = {};
#pragma unroll 1
    for (int start = 0; start < kLogitsRun; start += kBatch * kMmaDepth) {
      Packed<kInput.router_input, 4> inputs[kBatch][kTokenOctets];
      Packed<kInput.router_weight, 4> weights[kBatch][kExpertOctets];
#pragma unroll
      for (int step = 0; step < kBatch; ++step) {
        const int column = run * kLogitsRun + start + 4 * lane_in_quad();
#pragma unroll
        for (int n = 0; n < kExpertOctets; ++n) {
          weights[step][n] = load<kInput.router_weight>(weight_row(in_tile(n, quad_index())), rows,
                                                        kTokenOctets, column, step);
        }
#pragma unroll
        for (int m = 0; m < kTokenOctets; ++m) {
          inputs[step][m] =
              load<kInput.router_input>(input_row(in_tile(m, quad_index())), rows, m, column, step);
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
    if (2 * lane_in_quad() >> side_shift_ != quad_index() >> side_shift_) return;
#pragma unroll
    for (int m = 0; m < kTokenOctets; ++m) {
#pragma unroll
      for (int n = 0; n < kExpertOctets; ++n) {
        float* pair = &result[in_tile(m, quad_index())][in_tile(n, 2 * lane_in_quad())];
        pair[0] = sums[m / 2][n][2 * (m % 2)];
        pair[1] = sums[m / 2][n][2 * (m % 2) + 1];
      }
    }
  }

  const LayerParams& params_;
  // Each run has 2^side_shift_ of an octet's rows or columns.
  int side_shift_;
  int first_token_;
  int first_expert_;
  int last_expert_;
};

// The shared expert's router has one row, so a warp takes a token.
MOEFUSE_INLINE void gate_shared_expert(const LayerParams& params, int token) {
  constexpr int kAtOnce = 8;
  float sum = 0.0F;
#pragma unroll 4
  for (int column = lane_index() * kAtOnce; column < kInput.shared_gate_width;
       column += kWarpSize * kAtOnce) {
    const auto x = Packed<kInput.x, kAtOnce>::template load<kInput.aligned>(
        address_of(params.x, kInput.x, token, column));
    const auto gate = Packed<kInput.shared_gate, kAtOnce>::template load<kInput.aligned>(
        address_of(params.shared_gate, kInput.shared_gate, 0, column));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sum = fmaf(x[i], gate[i], sum);
  }
  sum = warp_sum(sum);
  if (lane_index() == 0) params.workspace.shared_weights[token] = math::sigmoid(sum);
}

}  // namespace moefuse::cuda
