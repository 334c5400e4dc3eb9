#include "scaled_layers.h"

#include <array>
#include <random>

namespace moefuse::bench {
namespace {

// As models are published. A side of 0 is the whole row.
struct Recipe {
  const char* name;
  DType codes;
  DType scales = DType::kF32;
  int block_rows = 0;
  int block_columns = 0;
  bool has_zero_points = false;
};

constexpr auto kRecipes = std::to_array<Recipe>({
    {"BF16", DType::kBF16},
    {"FP8, 128 x 128", DType::kF8E4M3, DType::kF32, 128, 128},
    {"INT8, by row", DType::kI8, DType::kBF16, 1, 0},
    {"MXFP4", DType::kF4E2M1x2, DType::kF8E8M0, 1, 32},
    {"NVFP4", DType::kF4E2M1x2, DType::kF8E4M3, 1, 16},
    {"INT4, 1 x 32", DType::kI4x2, DType::kBF16, 1, 32},
    {"INT4, 1 x 128, zero points", DType::kI4x2, DType::kF16, 1, 128, true},
});

// Each byte is `least` plus 0 to 7.
Tensor random_bytes(DType dtype, const Dims& shape, int least) {
  const Tensor pattern = Tensor::empty(DType::kU8, {100'003});
  std::mt19937 generator(least);
  for (std::int64_t i = 0; i < pattern.num_bytes(); ++i) {
    static_cast<std::uint8_t*>(pattern.data)[i] = least + generator() % 8;
  }
  Tensor all = Tensor::empty(dtype, shape);
  repeat(pattern, all);
  return all;
}

// Of a size that is ordinary in every floating-point dtype.
Tensor random_numbers(DType dtype, const Dims& shape) {
  return random_bytes(dtype, shape, dtype == DType::kF8E8M0 ? 116 : 0x34);
}

ExpertsSpec experts_in(const Recipe& recipe, int experts, int hidden, int inner) {
  ExpertsSpec spec;
  const auto fill = [&](int rows, int columns, Tensor& codes, auto& scales, auto& zero_points,
                        auto& global_scale) {
    codes =
        random_numbers(recipe.codes, {experts, rows, columns / values_per_element(recipe.codes)});
    if (recipe.block_rows == 0) return;
    const Dims blocks = {experts, rows / recipe.block_rows,
                         recipe.block_columns == 0 ? 1 : columns / recipe.block_columns};
    scales = random_numbers(recipe.scales, blocks);
    if (recipe.has_zero_points) zero_points = random_bytes(DType::kU8, blocks, 4);
    if (recipe.scales == DType::kF8E4M3) global_scale = random_numbers(DType::kF32, {experts});
  };
  fill(2 * inner, hidden, spec.gate_up, spec.gate_up_scale, spec.gate_up_zero_point,
       spec.gate_up_global_scale);
  fill(hidden, inner, spec.down, spec.down_scale, spec.down_zero_point, spec.down_global_scale);
  return spec;
}

}  // namespace

std::vector<std::pair<std::string, LayerSpec>> scaled_layers(const Shape& shape) {
  const int experts = 2 * shape.top_k;
  std::vector<std::pair<std::string, LayerSpec>> layers;
  for (const Recipe& recipe : kRecipes) {
    layers.emplace_back(
        recipe.name,
        LayerSpec{.router_weight = random_numbers(DType::kF32, {experts, shape.hidden}),
                  .routing = {.num_experts = experts, .top_k = shape.top_k, .normalize = true},
                  .experts = experts_in(recipe, experts, shape.hidden, shape.inner)});
  }
  return layers;
}

}  // namespace moefuse::bench
