// Expert parallelism: each rank holds some of a layer's experts, and brings its own tokens. The
// output has the bits of a single device. docs/distributed.md describes the two paths.
//
// A shard is a `LayerSpec` whose `experts` are one rank's. The rest of it, `routing.num_experts`
// and `identity_experts` included, is the whole layer's. All ranks must make the same calls in the
// same order, one at a time, though their numbers of tokens may differ or be 0. `expert_map` and
// `Extras::scratch` are refused.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "moefuse/layer.h"

namespace moefuse {

namespace detail {
class PeerRunner;
}
namespace distributed {
class Wire;
}

struct Rank {
  int index = 0;
  int count = 1;
};

struct ExpertRange {
  int first = 0;
  int count = 0;
};

/// The experts are dealt out in runs, and the first `num_experts % rank.count` runs are one longer.
/// `num_experts` leaves out the identity experts.
ExpertRange experts_of(Rank rank, int num_experts);

/// Like `Layer::from_pretrained`, but it reads no other rank's experts.
LayerSpec load_shard(const std::filesystem::path& folder, Rank rank,
                     std::optional<int> layer = std::nullopt, Device device = {},
                     std::optional<ActivationFormat> activations = std::nullopt);

/// The host's transport, such as NCCL or Gloo. Its work is ordered with the call's stream, and it
/// throws if a rank does not answer in time.
///
/// After a call has failed part of the way, the ranks' exchanges no longer pair up, and every later
/// use of this object throws `DeviceError`. So the layers of one group should share one.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual Rank rank() const = 0;
  /// Memory on the layer's device, aligned to 16 bytes, for as long as the result lives.
  virtual std::shared_ptr<void> allocate(std::int64_t bytes) = 0;
  /// Both buffers came from `allocate`. Each is one run of bytes for every rank, in order of rank.
  virtual void all_to_all(const void* send, std::span<const std::int64_t> send_bytes, void* receive,
                          std::span<const std::int64_t> receive_bytes) = 0;

 private:
  friend class distributed::Wire;
  bool has_unfinished_call_ = false;
};

/// Throws `ArgumentError` on every rank unless their shards are parts of one layer, and they pass
/// the same `settings`. Shapes and options are compared, and the values of weights are not.
void require_agreement(const LayerSpec& shard, std::string_view settings, Collectives& collectives,
                       Stream stream = {});

/// The general path, on any devices. A call waits for the stream, so it cannot be captured.
class CollectiveLayer {
 public:
  /// Compiles the kernels for BF16 inputs, and then requires that the ranks agree.
  CollectiveLayer(LayerSpec shard, std::shared_ptr<Collectives> collectives, Stream stream = {});

  /// As `Layer`'s. `x` has one dtype on all ranks, and `extras.counts` counts this rank's slots.
  void operator()(const Tensor& x, const Tensor& out, Stream stream = {},
                  const Extras& extras = {}) const;
  /// Involves no other rank.
  void route(const Tensor& x, const Choice& choice, Stream stream = {},
             const Extras& extras = {}) const;
  /// Compiles for other inputs, so that no rank waits while another compiles.
  void warm(DType dtype) const;
  /// Throws if a call on these collectives has failed part of the way.
  void check() const;

  const LayerSpec& spec() const;

 private:
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

inline constexpr int kMaxPeers = 16;

/// The memory of the fast path, on GPUs that can read and write each other's.
struct Peers {
  /// This rank's place in `buffers`.
  int rank = 0;
  /// Every rank's buffer, as this GPU sees it: `buffer_bytes` each, aligned to 256. All must be
  /// zero before any rank's first call. Layers that run on one stream may share them.
  std::vector<void*> buffers = {};
  std::int64_t buffer_bytes = 0;
  /// In one rank's call.
  int max_tokens = 0;
  /// How long a kernel waits for another rank.
  double timeout_seconds = 60;
  /// The blocks of a launch, or 0 for one on each multiprocessor.
  int blocks = 0;
  /// Keeps the buffers alive. Empty when the caller does that.
  std::shared_ptr<const void> owner = {};
};

/// The fast path: one launch, in which the kernel reads tokens from its peers and writes their
/// results back. It never waits on the host, and can be captured in a CUDA graph.
///
/// If a rank does not come in time, the output is NaN, and every later call throws `DeviceError`.
class PeerLayer {
 public:
  /// The least `Peers::buffer_bytes`, which is the same on every rank. It needs shapes alone.
  static std::int64_t buffer_bytes(const LayerSpec& shard, Rank rank, int max_tokens);

  /// Compiles the kernel for BF16 inputs.
  PeerLayer(LayerSpec shard, const Peers& peers);

  /// As `Layer`'s. `extras.counts` counts this rank's slots.
  void operator()(const Tensor& x, const Tensor& out, Stream stream = {},
                  const Extras& extras = {}) const;
  /// Involves no other rank.
  void route(const Tensor& x, const Choice& choice, Stream stream = {},
             const Extras& extras = {}) const;
  /// Compiles for other inputs, so that no rank waits while another compiles.
  void warm(DType dtype) const;
  /// Throws if a call that has finished gave up on a rank. It does not wait for the stream.
  void check() const;

  const LayerSpec& spec() const { return shard_; }

 private:
  LayerSpec shard_;
  std::shared_ptr<const detail::RouterRunner> router_;
  std::shared_ptr<const detail::PeerRunner> runner_;
};

/// Tokens as the GPU multiplies them with FP8 weights.
struct Fp8Rows {
  /// [T, H], e4m3. Rows start on multiples of 16 bytes.
  Tensor codes = {};
  /// [T, ceil(H/128)], F32.
  Tensor scales = {};
};

/// Fills `rows` from `x` ([T, H], on a GPU), as a layer does for itself.
void quantize(const Tensor& x, const Fp8Rows& rows, Stream stream = {});

/// The fast path for callers that route and quantise for themselves.
class PeerExperts {
 public:
  /// Of `routing`, only `num_experts` and `top_k` count.
  static std::int64_t buffer_bytes(const ExpertsSpec& own, const Routing& routing, Rank rank,
                                   int max_tokens);

  /// `own` takes FP8 activations, and has no identity experts.
  PeerExperts(const ExpertsSpec& own, const Routing& routing, const Peers& peers);

  /// The ids count through all ranks' experts. `out` is [T, H] in F32, F16 or BF16. Each entry of
  /// `received` (I32, one for each own expert) grows by the slots that all ranks sent there.
  void operator()(const Fp8Rows& x, const Choice& choice, const Tensor& out, Stream stream = {},
                  const std::optional<Tensor>& received = {}) const;
  void check() const;

 private:
  LayerSpec shard_;
  std::shared_ptr<const detail::PeerRunner> runner_;
};

}  // namespace moefuse
