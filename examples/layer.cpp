// Runs a small layer on the CPU, from weights in the program's own memory.
#include <moefuse/moefuse.h>

#include <iostream>
#include <vector>

int main() {
  constexpr int kTokens = 3;
  constexpr int kExperts = 4;
  constexpr int kHidden = 64;
  constexpr int kWidth = 32;
  const auto view = [](std::vector<float>& values, const moefuse::Dims& shape) {
    return moefuse::Tensor::view(values.data(), moefuse::DType::kF32, shape);
  };

  // Every projection takes the mean of its input, so each expert maps ones to silu(1) = 0.731.
  std::vector<float> router(kExperts * kHidden, 0.0F);
  std::vector<float> gate_up(kExperts * 2 * kWidth * kHidden, 1.0F / kHidden);
  std::vector<float> down(kExperts * kHidden * kWidth, 1.0F / kWidth);

  // The layer borrows the weights, which must outlive it.
  const moefuse::Layer layer({
      .router_weight = view(router, {kExperts, kHidden}),
      .routing = {.num_experts = kExperts, .top_k = 2, .normalize = true},
      .experts = {.gate_up = view(gate_up, {kExperts, 2 * kWidth, kHidden}),
                  .down = view(down, {kExperts, kHidden, kWidth})},
  });

  std::vector<float> x(kTokens * kHidden, 1.0F);
  std::vector<float> y(x.size());
  layer(view(x, {kTokens, kHidden}), view(y, {kTokens, kHidden}));
  std::cout << "y[0][0] = " << y[0] << '\n';
}
