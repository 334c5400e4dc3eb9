// `gguf_decode DTYPE` reads 128 blocks from stdin. It writes their weights as FP32: first as the
// reference decodes them, and then as the CPU's kernels do on each instruction set.
#include <hwy/targets.h>

#include <cstdio>
#include <string>
#include <vector>

#include "cpu/int8.h"
#include "gguf/blocks.h"
#include "reference/reference.h"

namespace moefuse {
namespace {

constexpr std::int64_t kRows = 128;

// An input of one 1 picks out a column.
std::vector<cpu::Int8Group> one_at(std::int64_t column, std::int64_t columns) {
  std::vector<cpu::Int8Group> groups(columns / cpu::kGroupSize);
  cpu::Int8Group& group = groups[column / cpu::kGroupSize];
  group.codes[column % cpu::kGroupSize] = 1;
  group.scale = 1;
  cpu::set_sums(group);
  return groups;
}

void write(const std::vector<float>& weights) {
  std::fwrite(weights.data(), sizeof(float), weights.size(), stdout);
}

void write_decoded(const Tensor& blocks) {
  const std::vector<double> exact = reference::read_values(blocks).values;
  std::vector<float> weights(exact.begin(), exact.end());
  write(weights);
  const std::int64_t columns = values_per_element(blocks.dtype);
  for (std::int64_t targets = hwy::SupportedTargets(); targets != 0; targets &= targets - 1) {
    hwy::SetSupportedTargetsForTest(targets);
    for (std::int64_t column = 0; column < columns; ++column) {
      const std::vector<cpu::Int8Group> input = one_at(column, columns);
      std::array<float, kRows> out;
      cpu::multiply_int8({blocks.data, blocks.dtype, columns, 1}, 0, std::array{input.data()},
                         {out.data(), 1, kRows, kRows});
      for (std::int64_t row = 0; row < kRows; ++row) weights[row * columns + column] = out[row];
    }
    write(weights);
  }
}

}  // namespace
}  // namespace moefuse

int main(int argc, char** argv) {
  for (const moefuse::DType format : moefuse::test::gguf_formats()) {
    if (argc != 2 || to_string(format) != argv[1]) continue;
    const auto blocks = moefuse::Tensor::empty(format, {moefuse::kRows, 1});
    if (std::fread(blocks.data, blocks.num_bytes(), 1, stdin) != 1) return 1;
    moefuse::write_decoded(blocks);
    return 0;
  }
  return 1;
}
