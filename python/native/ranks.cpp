#include "ranks.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <utility>
#include <vector>

#include "calls.h"
#include "ffi/specs.h"
#include "moefuse/distributed.h"

namespace moefuse::python {
namespace {

Rank read_rank(Arguments& arguments) {
  return {arguments.integer("rank"), arguments.integer("ranks")};
}

void* read_address(Arguments& arguments, std::string_view name) {
  return std::bit_cast<void*>(arguments.long_integer(name));
}

// Only integers cross, and -1 for a failure. Python keeps what it has allocated until the call is
// over.
class PythonCollectives final : public Collectives {
 public:
  PythonCollectives(Rank rank, Arguments& arguments)
      : rank_(rank),
        allocate_(arguments.function("allocate")),
        all_to_all_(arguments.function("all_to_all")) {}

  Rank rank() const override { return rank_; }

  std::shared_ptr<void> allocate(std::int64_t bytes) override {
    return {std::bit_cast<void*>(invoke(allocate_, {bytes})), [](void* /*data*/) {}};
  }

  void all_to_all(const void* send, std::span<const std::int64_t> send_bytes, void* receive,
                  std::span<const std::int64_t> receive_bytes) override {
    std::vector numbers = {std::bit_cast<std::int64_t>(send), std::bit_cast<std::int64_t>(receive)};
    for (const auto bytes : {send_bytes, receive_bytes}) {
      numbers.insert(numbers.end(), bytes.begin(), bytes.end());
    }
    invoke(all_to_all_, numbers);
  }

 private:
  static std::int64_t invoke(const std::shared_ptr<void>& function,
                             const std::vector<std::int64_t>& numbers) {
    std::vector<TVMFFIAny> values(numbers.size());
    std::ranges::transform(numbers, values.begin(), make_integer);
    TVMFFIAny result{};
    check(TVMFFIFunctionCall(function.get(), values.data(), static_cast<int>(values.size()),
                             &result));
    if (result.v_int64 < 0) fail<DeviceError>("the transport failed");
    return result.v_int64;
  }

  Rank rank_;
  std::shared_ptr<void> allocate_;
  std::shared_ptr<void> all_to_all_;
};

Fp8Rows read_fp8_rows(Arguments& arguments) {
  return {view_of(arguments.tensor("codes"), "codes"),
          view_of(arguments.tensor("scales"), "scales")};
}

TVMFFIAny call_of(const PeerExperts& experts) {
  return make_function([experts](Arguments& call) {
    const Tokens out(call, "out");
    const Fp8Rows x = read_fp8_rows(call);
    const Choice choice = out.read_choice(call);
    std::optional<Tensor> received;
    if (!call.skip_none()) received = view_of(call.tensor("received"), "received");
    experts(x, choice, out.rows(), out.stream(), received);
    return kNone;
  });
}

struct Shard {
  Rank rank;
  LayerSpec spec;
  // Otherwise the caller routes, and only the experts and the routing's sizes count.
  bool has_router = true;

  TVMFFIAny on_collectives(Arguments& arguments) const {
    const auto collectives = std::make_shared<PythonCollectives>(rank, arguments);
    return members_of(CollectiveLayer(spec, collectives, {read_address(arguments, "stream")}));
  }

  TVMFFIAny agree(Arguments& arguments) const {
    PythonCollectives collectives(rank, arguments);
    const Stream stream = {read_address(arguments, "stream")};
    require_agreement(spec, arguments.text("settings"), collectives, stream);
    return kNone;
  }

  TVMFFIAny buffer_bytes(Arguments& arguments) const {
    const int tokens = arguments.integer("max_tokens");
    return make_integer(has_router
                            ? PeerLayer::buffer_bytes(spec, rank, tokens)
                            : PeerExperts::buffer_bytes(spec.experts, spec.routing, rank, tokens));
  }

  TVMFFIAny on_peers(Arguments& arguments) const {
    Peers peers = {.rank = rank.index,
                   .buffer_bytes = arguments.long_integer("buffer_bytes"),
                   .max_tokens = arguments.integer("max_tokens"),
                   .timeout_seconds = arguments.real("timeout"),
                   .owner = arguments.function("owner")};
    while (!arguments.at_end()) peers.buffers.push_back(read_address(arguments, "buffers"));
    return has_router ? members_of(PeerLayer(spec, peers))
                      : call_of(PeerExperts(spec.experts, spec.routing, peers));
  }

  TVMFFIAny operator()(Arguments& arguments) const {
    const std::string_view member = arguments.text("member");
    if (member == "device") return make_text(to_string(spec.experts.gate_up.device));
    if (member == "on_collectives") return on_collectives(arguments);
    if (member == "agree") return agree(arguments);
    if (member == "buffer_bytes") return buffer_bytes(arguments);
    if (member == "on_peers") return on_peers(arguments);
    fail("member: expected one of a shard's, got '{}'", member);
  }
};

}  // namespace

TVMFFIAny range_of_experts(Arguments& arguments) {
  const Rank rank = read_rank(arguments);
  const auto [first, count] = experts_of(rank, arguments.integer("num_experts"));
  return make_text(fmt::format("[{}, {}]", first, first + count));
}

TVMFFIAny make_shard(Arguments& arguments) {
  return make_function(Shard{read_rank(arguments), read_spec<LayerSpec>(arguments)});
}

TVMFFIAny make_expert_shard(Arguments& arguments) {
  Shard shard = {.rank = read_rank(arguments), .spec = {}, .has_router = false};
  shard.spec.routing.num_experts = arguments.integer("num_experts");
  shard.spec.routing.top_k = arguments.integer("num_topk");
  shard.spec.experts = read_spec<ExpertsSpec>(arguments);
  return make_function(std::move(shard));
}

TVMFFIAny read_shard(Arguments& arguments) {
  const Rank rank = read_rank(arguments);
  const std::string_view folder = arguments.text("folder");
  const std::optional<int> index = arguments.optional(&Arguments::integer, "layer");
  const Device device = find_device(arguments.text("device"));
  return make_function(
      Shard{rank, load_shard(folder, rank, index, device, read_activations(arguments))});
}

TVMFFIAny quantize_rows(Arguments& arguments) {
  const Tokens x(arguments, "x");
  quantize(x.rows(), read_fp8_rows(arguments), x.stream());
  return kNone;
}

}  // namespace moefuse::python
