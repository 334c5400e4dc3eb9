// The fast path's operations: their checks, in front of the CUDA back end.
#include <bit>
#include <utility>

#include "core/argument.h"
#include "core/fail.h"
#include "core/parts.h"
#include "core/validate.h"
#include "cuda/launch/ops.h"
#include "cuda/launch/peers.h"
#include "cuda/launch/target.h"
#include "distributed/shard.h"
#include "layer/runner_for.h"

namespace moefuse {
namespace {

constexpr std::uintptr_t kBufferAlignment = 256;
constexpr double kLongestTimeout = 86400;

void check_ranks(Rank rank) {
  if (rank.count < 1 || rank.count > kMaxPeers) {
    fail("ranks: expected 1 to {} for the fast path, got {}", kMaxPeers, rank.count);
  }
}

Rank rank_of(const Peers& peers) { return {peers.rank, static_cast<int>(peers.buffers.size())}; }

const LayerSpec& checked(const LayerSpec& shard, Rank rank) {
  if (!shard.has_router_weight()) {
    fail("router_weight: expected one for the fast path, which takes no logits, got none");
  }
  distributed::validate_shard(shard, rank);
  return shard;
}

int gpu_of(std::string_view name, const Tensor& tensor) {
  if (tensor.device.kind != DeviceKind::kCuda) {
    fail("{}: expected a tensor on a GPU for the fast path, got one on {}", name,
         to_string(tensor.device));
  }
  if (const cuda::Target target = cuda::target_of(tensor.device.index); !target.is_hopper()) {
    fail(
        "{}: expected a tensor on a Hopper GPU for the fast path, got one on an {}; leave out "
        "max_tokens for the general path",
        name, target.name());
  }
  return tensor.device.index;
}

std::shared_ptr<const detail::PeerRunner> make_runner(const LayerSpec& shard, const Peers& peers) {
  check_ranks(rank_of(peers));
  const ExpertRange own = distributed::own_experts(shard, rank_of(peers));
  validate_has_data(shard);
  for (void* const buffer : peers.buffers) {
    if (buffer == nullptr || std::bit_cast<std::uintptr_t>(buffer) % kBufferAlignment != 0) {
      fail("buffers: expected multiples of {}, got address {}", kBufferAlignment, buffer);
    }
  }
  if (!(peers.timeout_seconds > 0 && peers.timeout_seconds <= kLongestTimeout)) {
    fail("timeout: expected up to {} s, and above 0, got {}", kLongestTimeout,
         peers.timeout_seconds);
  }
  const int most = cuda::device_info(gpu_of("gate_up", shard.experts.gate_up)).multiprocessors;
  if (peers.blocks < 0 || peers.blocks > most) {
    fail("blocks: expected 0 to {}, the GPU's multiprocessors, got {}", most, peers.blocks);
  }
  return std::make_shared<detail::PeerRunner>(shard, own, peers);
}

LayerSpec shard_of(const ExpertsSpec& own, const Routing& routing) {
  validate(own);
  if (!Bank(own).takes_fp8_activations() || own.identity_experts != 0) {
    fail("gate_up: expected experts that take FP8 activations, and no identity experts");
  }
  return {.routing = {.num_experts = routing.num_experts, .top_k = routing.top_k}, .experts = own};
}

// `like` is [T, H].
void check_fp8_rows(const Fp8Rows& rows, const Argument& like) {
  const Dims& shape = like.tensor.shape;
  Argument{"codes", rows.codes}.has_shape(shape, "[T, H]").has_dtype(DType::kF8E4M3);
  Argument{"scales", rows.scales}
      .has_shape({shape[0], (shape[1] + kScaleBlock - 1) / kScaleBlock}, "[T, ceil(H/128)]")
      .has_dtype(DType::kF32);
  for (const Argument& part : {Argument{"codes", rows.codes}, Argument{"scales", rows.scales}}) {
    part.is_on_device_of(like).has_rows().has_data().is_apart_from(like);
  }
  if (shape[1] % kSmallScaleBlock != 0 || !cuda::has_aligned_rows(rows.codes)) {
    fail(
        "codes: expected rows of a multiple of {} that start on multiples of 16 bytes, got shape "
        "{} and strides {} at address {}",
        kSmallScaleBlock, to_string(shape), to_string(rows.codes.strides), rows.codes.data);
  }
}

}  // namespace

std::int64_t PeerLayer::buffer_bytes(const LayerSpec& shard, Rank rank, int max_tokens) {
  check_ranks(rank);
  return detail::PeerRunner::buffer_bytes(checked(shard, rank), rank, max_tokens);
}

PeerLayer::PeerLayer(LayerSpec shard, const Peers& peers)
    : shard_(std::move(shard)),
      router_(router_for(checked(shard_, rank_of(peers)))),
      runner_(make_runner(shard_, peers)) {
  warm(DType::kBF16);
}

void PeerLayer::operator()(const Tensor& x, const Tensor& out, Stream stream,
                           const Extras& extras) const {
  validate_layer_call(shard_, x, out, extras);
  distributed::require_no_scratch(extras);
  runner_->run_layer(x, out, stream, extras);
}

void PeerLayer::route(const Tensor& x, const Choice& choice, Stream stream,
                      const Extras& extras) const {
  distributed::require_no_scratch(extras);
  validate_router_call(shard_, x, choice, extras);
  if (x.shape[0] > 0) router_->route(x, choice, stream, extras);
}

void PeerLayer::warm(DType dtype) const {
  Argument{"dtype", {.dtype = dtype}}.has_dtype(kFloatTypes);
  runner_->warm(dtype);
}

void PeerLayer::check() const { runner_->check(); }

void quantize(const Tensor& x, const Fp8Rows& rows, Stream stream) {
  const Argument input{"x", x};
  input.has_rank(2, "[T, H]").has_dtype(kFloatTypes).has_rows().has_data();
  check_fp8_rows(rows, input);
  Argument{"codes", rows.codes}.is_writable();
  Argument{"scales", rows.scales}.is_writable();
  gpu_of("x", x);
  if (x.num_elements() > 0) cuda::quantize(x, rows.codes, rows.scales, stream);
}

std::int64_t PeerExperts::buffer_bytes(const ExpertsSpec& own, const Routing& routing, Rank rank,
                                       int max_tokens) {
  const LayerSpec shard = shard_of(own, routing);
  check_ranks(rank);
  distributed::own_experts(shard, rank);
  return detail::PeerRunner::buffer_bytes(shard, rank, max_tokens);
}

PeerExperts::PeerExperts(const ExpertsSpec& own, const Routing& routing, const Peers& peers)
    : shard_(shard_of(own, routing)), runner_(make_runner(shard_, peers)) {
  runner_->warm(DType::kF8E4M3);
}

void PeerExperts::operator()(const Fp8Rows& x, const Choice& choice, const Tensor& out,
                             Stream stream, const std::optional<Tensor>& received) const {
  const Argument output{"out", out};
  output.has_rank(2, "[T, H]")
      .has_shape({out.shape[0], shard_.experts.hidden_width()}, "[T, H]")
      .has_dtype(kFloatTypes);
  // `out` has the shape of x, and may be it.
  validate_experts_call(shard_.experts, out, choice, out);
  Argument{"ids", choice.ids}.has_shape({out.shape[0], shard_.routing.top_k}, "[T, k]");
  check_fp8_rows(x, output);
  if (received) {
    Argument{"received", *received}
        .has_shape({shard_.experts.num_experts()}, "[own experts]")
        .has_dtype(DType::kI32)
        .is_on_device_of(output)
        .has_rows()
        .has_data()
        .is_apart_from(output);
  }
  runner_->run_experts(x, choice, out, stream, received);
}

void PeerExperts::check() const { runner_->check(); }

}  // namespace moefuse
