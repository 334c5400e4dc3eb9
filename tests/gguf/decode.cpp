// `gguf_decode DTYPE` reads 32 blocks from stdin. It writes their weights as FP32: first as the
// reference decodes them, and then as the CPU's kernels do.
#include <cstdio>
#include <string>
#include <vector>

#include "cpu/int8.h"
#include "reference/reference.h"

int main(int argc, char** argv) {
  namespace cpu = moefuse::cpu;
  using moefuse::DType;
  constexpr std::int64_t kRows = 32;
  DType format = DType::kGgufQ8_0;
  while (argc == 2 && is_gguf(format) && to_string(format) != argv[1]) {
    format = static_cast<DType>(static_cast<int>(format) + 1);
  }
  if (argc != 2 || !is_gguf(format)) return 1;
  const auto blocks = moefuse::Tensor::empty(format, {kRows, 1});
  if (std::fread(blocks.data, blocks.num_bytes(), 1, stdin) != 1) return 1;

  const std::vector<double> exact = moefuse::reference::read_values(blocks).values;
  std::vector<float> weights(exact.begin(), exact.end());
  std::fwrite(weights.data(), sizeof(float), weights.size(), stdout);

  // An input of one 1 picks out a column.
  const std::int64_t columns = values_per_element(format);
  for (std::int64_t column = 0; column < columns; ++column) {
    std::vector<cpu::Int8Group> input(columns / cpu::kGroupSize);
    cpu::Int8Group& group = input[column / cpu::kGroupSize];
    group.codes[column % cpu::kGroupSize] = 1;
    group.scale = group.sum = group.half_sums[column % cpu::kGroupSize / 16] = 1;
    std::array<float, kRows> out;
    cpu::multiply_int8({blocks.data, format, columns, 1}, 0, {input.data(), 1},
                       {out.data(), 1, kRows, kRows});
    for (std::int64_t row = 0; row < kRows; ++row) weights[row * columns + column] = out[row];
  }
  std::fwrite(weights.data(), sizeof(float), weights.size(), stdout);
}
