#include "cli/extras.h"

#include <algorithm>
#include <cstring>

#include "presets/random.h"

namespace moefuse::cli {
namespace {

Tensor made_up_token_ids(const Tensor& x, std::int64_t vocabulary) {
  Tensor ids = Tensor::empty(DType::kI64, {x.shape[0]});
  for (std::int64_t token = 0; token < x.shape[0]; ++token) {
    std::uint64_t seed = 0;
    std::memcpy(&seed, x[token].data, sizeof(seed));
    static_cast<std::int64_t*>(ids.data)[token] = static_cast<std::int64_t>(
        checkpoint::random_bits(seed, 0) % std::max<std::int64_t>(vocabulary, 1));
  }
  return ids;
}

// Each row, repeated or cut to `width`.
Tensor with_width(const Tensor& x, std::int64_t width) {
  Tensor result = Tensor::empty(x.dtype, {x.shape[0], width}, x.device);
  for (std::int64_t first = 0; first < width; first += x.shape[1]) {
    const std::int64_t count = std::min(x.shape[1], width - first);
    copy(x.slice(1, 0, count), result.slice(1, first, first + count));
  }
  return result;
}

}  // namespace

Extras made_up_extras(const LayerSpec& spec, const Tensor& x) {
  Extras extras;
  if (spec.expert_table) {
    extras.token_ids =
        made_up_token_ids(x.to(Device::cpu()), spec.expert_table->shape[0]).to(x.device);
  }
  if (spec.needs_router_input()) extras.router_input = with_width(x, spec.router_width());
  return extras;
}

}  // namespace moefuse::cli
