#include "cuda/launch/peers.h"

#include <atomic>
#include <bit>
#include <cmath>
#include <utility>

#include "core/fail.h"
#include "cuda/launch/configs.h"
#include "cuda/launch/workspace.h"
#include "cuda/runtime/scratch.h"

namespace moefuse::detail {
namespace {

static_assert(kMaxPeers == cuda::kMaxRanks);

// A block may wait for one that waits twice for peers. Powers of two make fewer variants.
int patience_for(double timeout_seconds) {
  constexpr double kTickSeconds = 0x1p32 / 1e9;
  return static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::ceil(2 * timeout_seconds / kTickSeconds)) + 2));
}

// The layout does not depend on the dtype of x.
cuda::WorkspaceLayout layout_of(const LayerSpec& shard, int ranks, int max_tokens,
                                cuda::WorkspaceBase base = {}) {
  cuda::KernelConfig config = PeerRunner::config(
      shard, {DType::kBF16, DType::kBF16, shard.routing.top_k, true}, ranks, max_tokens);
  // That of the first rank, so that all have one size.
  config.experts.num_experts = cuda::ceil_div(config.experts.first_identity, ranks);
  const int limit = cuda::max_chunk_tokens(config);
  if (max_tokens < 1 || max_tokens > limit) {
    fail("max_tokens: expected 1 to {} for this layer on {} ranks, got {}", limit, ranks,
         max_tokens);
  }
  return cuda::lay_out_workspace(config, max_tokens, true, base);
}

// A rank's buffer starts with the counters.
std::int64_t bytes_of(const cuda::WorkspaceLayout& layout) {
  return static_cast<std::int64_t>(cuda::kMaxCounterBytes + layout.size.bytes);
}

}  // namespace

cuda::KernelConfig PeerRunner::config(const LayerSpec& shard, cuda::CallKind call, int ranks,
                                      int max_tokens) {
  cuda::KernelConfig config = cuda::kernel_config(LayerParts(shard), call);
  // Here a shard without a router weight stands for experts alone.
  if (!shard.has_router_weight()) {
    config.routing.logits = cuda::Logits::kNone;
  }
  config.experts.first_identity = shard.routing.num_experts - shard.experts.identity_experts;
  config.experts.peers = {ranks, max_tokens};
  return config;
}

std::int64_t PeerRunner::buffer_bytes(const LayerSpec& shard, Rank rank, int max_tokens) {
  return bytes_of(layout_of(shard, rank.count, max_tokens));
}

PeerRunner::PeerRunner(LayerSpec shard, ExpertRange own, Peers peers)
    : constants_(cuda::constant_params(LayerParts(shard), cuda::kHopper)),
      shard_(std::move(shard)),
      router_(shard_),
      peers_(std::move(peers)),
      status_(cuda::allocate_mapped(device(), sizeof(std::uint32_t))) {
  void* const buffer = peers_.buffers[peers_.rank];
  const cuda::WorkspaceLayout layout =
      layout_of(shard_, ranks(), peers_.max_tokens,
                {buffer, static_cast<std::byte*>(buffer) + cuda::kMaxCounterBytes});
  if (peers_.buffer_bytes < bytes_of(layout)) {
    fail("buffer_bytes: expected at least {}, got {}", bytes_of(layout), peers_.buffer_bytes);
  }
  constants_.workspace = layout.buffers;
  cuda::PeerParams& params = constants_.peers;
  for (int rank = 0; rank < ranks(); ++rank) {
    params.offsets[rank] =
        std::bit_cast<std::intptr_t>(peers_.buffers[rank]) - std::bit_cast<std::intptr_t>(buffer);
  }
  params.timeout_ns = static_cast<std::uint64_t>(peers_.timeout_seconds * 1e9);
  params.status = new (status_.get()) std::uint32_t{0};
  params.rank = peers_.rank;
  params.first_expert = own.first;
}

void PeerRunner::run_layer(const Tensor& x, const Tensor& out, Stream stream,
                           const Extras& extras) const {
  cuda::Launch launch = begin(x);
  launch.add_router(router_, x, extras);
  launch.add_experts(x, out);
  run(cuda::CallKind::of(x, extras, shard_.routing.top_k), launch, stream);
}

void PeerRunner::run_experts(const Fp8Rows& x, const Choice& choice, const Tensor& out,
                             Stream stream, const std::optional<Tensor>& received) const {
  cuda::Launch launch = begin(x.codes);
  launch.params.x_scales = launch.rows_of(x.scales);
  if (received) launch.params.peers.received = static_cast<std::int32_t*>(received->data);
  launch.add_choice(choice);
  launch.add_experts(x.codes, out);
  run(cuda::CallKind::of(x.codes, {}, shard_.routing.top_k), launch, stream);
}

void PeerRunner::warm(DType input) const { kernel_for({input, input, shard_.routing.top_k, true}); }

void PeerRunner::check() const {
  const std::uint32_t missing = std::atomic_ref(*constants_.peers.status).load();
  if (missing == 0) return;
  fail<DeviceError>("rank {} did not answer within {} s, so these buffers can no longer be used",
                    missing - 1, peers_.timeout_seconds);
}

const cuda::LayerKernel& PeerRunner::kernel_for(cuda::CallKind call) const {
  return kernels_.get(call, [&] {
    cuda::KernelConfig whole = config(shard_, call, ranks(), peers_.max_tokens);
    whole.patience = patience_for(peers_.timeout_seconds);
    cuda::Target target = cuda::target_of(device());
    if (peers_.blocks > 0) target.multiprocessors = peers_.blocks;
    return cuda::LayerKernel(device(), target, whole, constants_.router_weight);
  });
}

cuda::Launch PeerRunner::begin(const Tensor& x) const {
  check();
  if (x.shape[0] > peers_.max_tokens) {
    fail("x: expected at most max_tokens = {} tokens, got {}", peers_.max_tokens, x.shape[0]);
  }
  return {constants_, 0, static_cast<int>(x.shape[0])};
}

void PeerRunner::run(cuda::CallKind call, cuda::Launch& launch, Stream stream) const {
  const cuda::LayerKernel& kernel = kernel_for(call);
  const cuda::ContextScope context(device());
  kernel.run(launch.params, stream);
}

}  // namespace moefuse::detail
