#include "presets/random.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/threads.h"
#include "math/formats.h"

namespace moefuse::checkpoint {
namespace {

// SplitMix64's finaliser.
constexpr std::uint64_t mix(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31);
}

constexpr std::uint64_t draw(std::uint64_t seed, std::uint64_t index) {
  return mix(mix(seed) + (index + 1) * 0x9E3779B97F4A7C15U);
}

// The sum of four uniform 16-bit values, moved to mean 0 and deviation 1.
float bell(std::uint64_t bits) {
  constexpr int kMean = 2 * 0xFFFF;
  constexpr float kDeviation = 37837.227F;  // 2^16 / sqrt(3)
  int sum = 0;
  for (int shift = 0; shift < 64; shift += 16) sum += static_cast<std::uint16_t>(bits >> shift);
  return static_cast<float>(sum - kMean) / kDeviation;
}

// Two values an entry, so that one draw gives eight weights. It fits the L1 cache.
using PairTable = std::array<std::array<std::uint8_t, 2>, 8192>;

PairTable make_pair_table() {
  const auto code = [](std::uint64_t index) {
    return math::float_to_e4m3(kFp8Deviation * bell(draw(0, index)));
  };
  const auto negated = [&](std::uint64_t index) {
    return static_cast<std::uint8_t>(code(index) ^ 0x80U);
  };
  PairTable table{};
  for (std::size_t i = 0; i < table.size(); i += 2) {
    table[i] = {code(i), code(i + 1)};
    table[i + 1] = {negated(i), negated(i + 1)};
  }
  return table;
}

inline void write_eight(const PairTable& table, std::uint64_t bits, std::uint8_t* destination) {
#pragma GCC unroll 4
  for (std::size_t pair = 0; pair < 4; ++pair) {
    std::memcpy(destination + 2 * pair, &table[(bits >> (16 * pair)) % table.size()], 2);
  }
}

}  // namespace

std::uint64_t random_bits(std::uint64_t seed, std::uint64_t index) { return draw(seed, index); }

void fill_bell_bf16(const Tensor& tensor, std::uint64_t seed, float deviation) {
  auto* const values = static_cast<std::uint16_t*>(tensor.data);
  const std::int64_t count = tensor.num_elements();
  with_team([=] {
#pragma omp parallel for firstprivate(seed, deviation)
    for (std::int64_t i = 0; i < count; ++i) {
      values[i] = math::float_to_bf16(deviation * bell(draw(seed, i)));
    }
  });
}

void fill_bell_fp8(const Tensor& tensor, std::uint64_t seed) {
  static const PairTable table = make_pair_table();
  auto* const codes = static_cast<std::uint8_t*>(tensor.data);
  const std::int64_t words = tensor.num_elements() / 8;
  with_team([=] {
#pragma omp parallel for firstprivate(seed, codes)
    for (std::int64_t word = 0; word < words; ++word) {
      write_eight(table, draw(seed, word), codes + 8 * word);
    }
  });
  std::array<std::uint8_t, 8> last{};
  write_eight(table, draw(seed, words), last.data());
  std::copy_n(last.begin(), tensor.num_elements() % 8, codes + 8 * words);
}

void fill_uniform_f32(const Tensor& tensor, std::uint64_t seed, float low, float high) {
  auto* const values = static_cast<float*>(tensor.data);
  const std::int64_t count = tensor.num_elements();
  for (std::int64_t i = 0; i < count; ++i) {
    values[i] = low + (high - low) * (static_cast<float>(draw(seed, i) >> 40) * 0x1p-24F);
  }
}

Tensor random_hidden_states(std::int64_t tokens, std::int64_t width, std::uint64_t seed) {
  // Keeps small seeds apart from those that weights are made with.
  constexpr std::uint64_t kInputSeeds = std::uint64_t{1} << 63;
  Tensor x = Tensor::empty(DType::kBF16, {tokens, width});
  fill_bell_bf16(x, kInputSeeds + seed, 1.0F);
  return x;
}

}  // namespace moefuse::checkpoint
