// The general path. An expert's rank runs each slot as a token with that one expert and weight 1,
// which gives the slot's output as a single device has it. The token's rank adds them up in order.
#include <numeric>
#include <utility>

#include "core/argument.h"
#include "core/fail.h"
#include "core/parts.h"
#include "cuda/launch/ops.h"
#include "distributed/plan.h"
#include "distributed/shard.h"
#include "distributed/wire.h"
#include "layer/ops.h"
#include "layer/runner_for.h"

namespace moefuse {
namespace {

using distributed::Counts;
using distributed::kLayerNumberBits;
using distributed::Parcel;
using distributed::Ticket;
using distributed::Wire;
using Runner = std::shared_ptr<const detail::Runner>;

// Slots are numbered in 32 bits, through all ranks.
constexpr std::int64_t kMostTokens = 1 << 20;

std::int64_t total(const Counts& counts) { return std::reduce(counts.begin(), counts.end()); }

// Without what the token's own rank does.
ExpertsSpec for_single_slots(ExpertsSpec experts) {
  // The sum that applies it starts from +0, and so could never give one device's -0.
  if (experts.output_scale <= 0) {
    fail("output_scale: expected one above 0 on the general path, got {}", experts.output_scale);
  }
  experts.identity_experts = 0;
  experts.output_scale = 1.0F;
  return experts;
}

// The same memory as another shape, or as another dtype of the same size.
Tensor viewed(Tensor tensor, DType dtype, const Dims& shape, const Dims& strides) {
  tensor.dtype = dtype;
  tensor.shape = shape;
  tensor.strides = strides;
  return tensor;
}

// For each token, `width` rows to add up in order, each with a weight.
struct Sums {
  static constexpr std::int32_t kNoRow = -1;

  void place(std::int64_t token, std::int64_t term, std::int64_t row, float weight) {
    rows[token * width + term] = static_cast<std::int32_t>(row);
    weights[token * width + term] = weight;
  }

  std::int64_t tokens;
  std::int64_t width;
  std::vector<std::int32_t> rows = std::vector<std::int32_t>(tokens * width, kNoRow);
  std::vector<float> weights = std::vector<float>(tokens * width);
};

}  // namespace

struct CollectiveLayer::Parts {
  class Call;

  Device device() const { return shard.experts.gate_up.device; }
  bool is_on_gpu() const { return device().kind == DeviceKind::kCuda; }
  // In which the back end keeps a slot's output.
  DType slot_dtype() const { return is_on_gpu() ? DType::kBF16 : DType::kF32; }

  LayerSpec shard;
  std::shared_ptr<Collectives> collectives;
  std::shared_ptr<const detail::RouterRunner> router = router_for(shard);
  Runner experts = runner_for(for_single_slots(shard.experts), device());
  Runner shared = shard.shared ? runner_for(*shard.shared, device()) : nullptr;
  bool sends_fp8 = cuda::has_fp8_activations(shard.experts, device());
  std::int32_t number = 0;
};

class CollectiveLayer::Parts::Call {
 public:
  Call(const Parts& parts, const Tensor& x, Stream stream)
      : parts_(parts),
        spec_(parts.shard),
        x_(x),
        stream_(stream),
        wire_(*parts.collectives, parts.device(), stream),
        tokens_(x.shape[0]),
        hidden_(x.shape[1]),
        one_(wire_.upload(std::vector{1.0F}, DType::kF32)) {}

  void run(const Tensor& out, const Extras& extras) {
    route(extras);
    parcels_ = distributed::sort_into_parcels(ids_, weights_, spec_.routing.top_k,
                                              distributed::experts_with_weights(spec_),
                                              wire_.rank().count);
    exchange_counts();
    const Tensor tickets = exchange_tickets();
    const Tensor replies = run_experts(exchange_tokens(), tickets);

    // The slots' outputs, then each token's shared output, then x for the identity experts.
    const std::int64_t slots = total(slots_sent_);
    const Tensor terms = wire_.empty(parts_.slot_dtype(), slots + 2 * tokens_, hidden_);
    wire_.exchange(replies, slots_received_, terms, slots_sent_);
    if (tokens_ > 0) {
      if (spec_.shared) run_shared(terms.slice(0, slots, slots + tokens_), extras);
      combine(terms, slots, out);
    }
    wire_.finish();
  }

 private:
  void route(Extras extras) {
    if (tokens_ == 0) return;
    const std::optional<Choice> record = std::exchange(extras.record, std::nullopt);
    const Choice choice = {wire_.empty(DType::kI32, tokens_, spec_.routing.top_k),
                           wire_.empty(DType::kF32, tokens_, spec_.routing.top_k)};
    parts_.router->route(x_, choice, stream_, extras);
    extras.counts.reset();
    if (record) parts_.router->route(x_, *record, stream_, extras);
    ids_ = wire_.download<std::int32_t>(choice.ids);
    weights_ = wire_.download<float>(choice.weights);

    skipped_ = extras.skip ? wire_.download<char>(*extras.skip) : std::vector<char>(tokens_);
    shared_weights_.assign(tokens_, 1.0F);
    if (!spec_.shared_gate) return;
    const Tensor gates = wire_.empty(DType::kF32, 1, tokens_);
    parts_.router->gate_shared(x_, gates[0], stream_);
    shared_weights_ = wire_.download<float>(gates);
  }

  // Every rank learns every parcel's size, and so where its rows will lie at their receiver.
  void exchange_counts() {
    std::vector<std::int32_t> mine;
    for (const Parcel& parcel : parcels_) {
      tokens_sent_.push_back(mine.emplace_back(parcel.tokens.size()));
      slots_sent_.push_back(mine.emplace_back(parcel.slots.size()));
    }
    mine.push_back(static_cast<std::int32_t>(x_.dtype) << kLayerNumberBits | parts_.number);
    const std::vector<std::int32_t> all = wire_.gather_from_all(mine);

    const auto [me, ranks] = wire_.rank();
    first_rows_.resize(ranks);
    for (int from = 0; from < ranks; ++from) {
      const auto theirs = std::span(all).subspan(from * mine.size(), mine.size());
      if (theirs.back() != mine.back()) refuse_other_call(from, theirs.back());
      tokens_received_.push_back(theirs[2 * me]);
      slots_received_.push_back(theirs[2 * me + 1]);
      for (int to = 0; from < me && to < ranks; ++to) first_rows_[to] += theirs[2 * to];
    }
  }

  // Every rank sees a difference, and stops here.
  [[noreturn]] void refuse_other_call(int other, std::int32_t dtype_and_layer) const {
    const int me = wire_.rank().index;
    // After a mix-up of layers, nobody knows which call comes next on the other ranks.
    if (dtype_and_layer % (1 << kLayerNumberBits) != parts_.number) {
      fail<DeviceError>("expected all ranks in one layer, got rank {} in another than rank {}",
                        other, me);
    }
    wire_.finish();
    fail("x: expected one dtype on all ranks, got {} on rank {} and {} on rank {}",
         to_string(x_.dtype), me,
         to_string(static_cast<DType>(dtype_and_layer >> kLayerNumberBits)), other);
  }

  Tensor exchange_tickets() const {
    std::vector<Ticket> tickets;
    for (std::size_t to = 0; to < parcels_.size(); ++to) {
      for (const Ticket& ticket : parcels_[to].tickets) {
        tickets.push_back({first_rows_[to] + ticket.row, ticket.expert,
                           spec_.experts.weight_on_input ? ticket.weight : 1.0F});
      }
    }
    const Tensor sent = wire_.upload(tickets);
    Tensor received = wire_.empty(sent.dtype, total(slots_received_), sent.shape[1]);
    wire_.exchange(sent, slots_sent_, received, slots_received_);
    return received;
  }

  Tensor exchange_tokens() const {
    std::vector<std::int32_t> order;
    for (const Parcel& parcel : parcels_) {
      order.insert(order.end(), parcel.tokens.begin(), parcel.tokens.end());
    }
    const Tensor sent = gathered(encoded_tokens(), wire_.upload(order));
    Tensor received = wire_.empty(sent.dtype, total(tokens_received_), sent.shape[1]);
    wire_.exchange(sent, tokens_sent_, received, tokens_received_);
    return received;
  }

  // What the back end would make of x. In FP8, a row is the codes and then their scales.
  Tensor encoded_tokens() const {
    if (!parts_.is_on_gpu()) return x_;
    if (!parts_.sends_fp8) {
      Tensor rows = wire_.empty(DType::kBF16, tokens_, hidden_);
      convert(x_, rows);
      return rows;
    }
    // A scale takes 4 bytes for every 128 codes, and rows must stay aligned to 16.
    constexpr std::int64_t kCodesPerVector = 4 * kScaleBlock;
    Tensor rows = wire_.empty(DType::kF8E4M3, tokens_,
                              hidden_ + 16 * ((hidden_ + kCodesPerVector - 1) / kCodesPerVector));
    quantize(x_, as_fp8(rows), stream_);
    return rows;
  }

  Fp8Rows as_fp8(const Tensor& rows) const {
    return {rows.slice(1, 0, hidden_),
            viewed(rows.slice(1, hidden_, rows.shape[1]), DType::kF32,
                   {rows.shape[0], (hidden_ + kScaleBlock - 1) / kScaleBlock},
                   {rows.shape[1] / size_of(DType::kF32), 1})};
  }

  Tensor run_experts(const Tensor& tokens, const Tensor& tickets) const {
    Tensor outputs = wire_.empty(parts_.slot_dtype(), tickets.shape[0], hidden_);
    if (tickets.shape[0] == 0) return outputs;
    const Tensor rows = gathered(tokens, tickets.slice(1, 0, 1));
    Choice choice = {tickets.slice(1, 1, 2), tickets.slice(1, 2, 3)};
    choice.weights.dtype = DType::kF32;
    if (parts_.sends_fp8) {
      const auto [codes, scales] = as_fp8(rows);
      parts_.experts->run_fp8_experts(codes, scales, choice, outputs, stream_);
    } else {
      parts_.experts->run_experts(rows, choice, outputs, stream_, {});
    }
    return outputs;
  }

  void run_shared(const Tensor& outputs, const Extras& extras) {
    std::vector<float> weights(tokens_, 1.0F);
    if (spec_.shared && spec_.shared->weight_on_input) std::swap(weights, shared_weights_);
    const Choice choice = {wire_.upload(std::vector<std::int32_t>(tokens_)),
                           wire_.upload(weights, DType::kF32)};
    parts_.shared->run_experts(x_, choice, outputs, stream_, {.skip = extras.skip});
  }

  void combine(Tensor terms, std::int64_t slots, const Tensor& out) const {
    const float scale = spec_.experts.output_scale;
    const int shared_terms = spec_.shared ? 1 : 0;
    if (spec_.experts.identity_experts > 0 || scale != 1) terms = with_inputs(terms, slots);
    Sums sums = routed_sums(slots, spec_.routing.top_k + (scale == 1 ? shared_terms : 0));
    if (scale != 1) {
      // The routed sums take the place of the inputs, and are each one term of a second sum.
      const std::int64_t first = slots + tokens_;
      add_up(terms, sums, terms.slice(0, first, first + tokens_));
      sums = {tokens_, 1 + shared_terms};
      for (std::int64_t t = 0; t < tokens_; ++t) sums.place(t, 0, first + t, scale);
    }
    for (std::int64_t t = 0; spec_.shared && t < tokens_; ++t) {
      if (skipped_[t] == 0) sums.place(t, sums.width - 1, slots + t, shared_weights_[t]);
    }
    add_up(terms, sums, out);
  }

  Sums routed_sums(std::int64_t slots, int width) const {
    const int top_k = spec_.routing.top_k;
    Sums sums = {tokens_, width};
    std::int64_t reply = 0;
    for (const Parcel& parcel : parcels_) {
      for (const std::int32_t slot : parcel.slots) {
        sums.place(slot / top_k, slot % top_k, reply++,
                   spec_.experts.weight_on_input ? 1.0F : weights_[slot]);
      }
    }
    for (std::int64_t slot = 0; slot < std::ssize(ids_); ++slot) {
      if (ids_[slot] < distributed::experts_with_weights(spec_)) continue;
      sums.place(slot / top_k, slot % top_k, slots + tokens_ + slot / top_k, weights_[slot]);
    }
    return sums;
  }

  void add_up(const Tensor& terms, const Sums& sums, const Tensor& out) const {
    const std::int64_t width = sums.width;
    const Tensor values = gathered(terms, wire_.upload(sums.rows));
    const Tensor weights = wire_.upload(sums.weights, DType::kF32);
    reduce(viewed(values, values.dtype, {tokens_, width, hidden_}, {width * hidden_, hidden_, 1}),
           viewed(weights, DType::kF32, {tokens_, width}, {width, 1}), out, stream_);
  }

  // In F32, since an identity expert's output is not rounded.
  Tensor with_inputs(const Tensor& terms, std::int64_t slots) const {
    Tensor wide = wire_.empty(DType::kF32, terms.shape[0], hidden_);
    const std::int64_t filled = spec_.shared ? slots + tokens_ : slots;
    convert(terms.slice(0, 0, filled), wide.slice(0, 0, filled));
    convert(x_, wide.slice(0, slots + tokens_, terms.shape[0]));
    return wide;
  }

  // As a sum of one term.
  void convert(const Tensor& from, const Tensor& to) const {
    const std::int64_t rows = from.shape[0];
    reduce(viewed(from, from.dtype, {rows, 1, hidden_}, {from.strides[0], hidden_, 1}),
           viewed(one_, DType::kF32, {rows, 1}, {0, 1}), to, stream_);
  }

  Tensor gathered(const Tensor& source, const Tensor& rows) const {
    Tensor result = wire_.empty(source.dtype, rows.shape[0], source.shape[1]);
    gather(source, rows, result, stream_);
    return result;
  }

  const Parts& parts_;
  const LayerSpec& spec_;
  const Tensor& x_;
  Stream stream_;
  Wire wire_;
  std::int64_t tokens_;
  std::int64_t hidden_;
  Tensor one_;

  std::vector<std::int32_t> ids_;
  std::vector<float> weights_;
  std::vector<char> skipped_;
  std::vector<float> shared_weights_;
  std::vector<Parcel> parcels_;
  Counts tokens_sent_;
  Counts slots_sent_;
  Counts tokens_received_;
  Counts slots_received_;
  // Where this rank's parcel starts among each receiver's rows.
  std::vector<std::int32_t> first_rows_;
};

CollectiveLayer::CollectiveLayer(LayerSpec shard, std::shared_ptr<Collectives> collectives,
                                 Stream stream) {
  distributed::validate_shard(shard, collectives->rank());
  validate_has_data(shard);
  const auto parts = std::make_shared<Parts>(Parts{std::move(shard), std::move(collectives)});
  parts_ = parts;
  warm(DType::kBF16);
  parts->number =
      distributed::agree(spec(), parts->sends_fp8 ? "collectives, FP8 tokens" : "collectives",
                         *parts_->collectives, stream);
}

void CollectiveLayer::operator()(const Tensor& x, const Tensor& out, Stream stream,
                                 const Extras& extras) const {
  validate_layer_call(spec(), x, out, extras);
  distributed::require_no_scratch(extras);
  if (x.shape[0] > kMostTokens) {
    fail("x: expected at most {} tokens on a rank, got {}", kMostTokens, x.shape[0]);
  }
  Parts::Call(*parts_, x, stream).run(out, extras);
}

void CollectiveLayer::route(const Tensor& x, const Choice& choice, Stream stream,
                            const Extras& extras) const {
  validate_router_call(spec(), x, choice, extras);
  distributed::require_no_scratch(extras);
  if (x.shape[0] > 0) parts_->router->route(x, choice, stream, extras);
}

void CollectiveLayer::warm(DType dtype) const {
  Argument{"dtype", {.dtype = dtype}}.has_dtype(kFloatTypes);
  parts_->router->warm(dtype);
  parts_->experts->warm(parts_->sends_fp8 ? DType::kF8E4M3 : DType::kBF16, 1);
  if (parts_->shared) parts_->shared->warm(dtype, 1);
  if (parts_->is_on_gpu()) cuda::warm_ops(parts_->device().index);
}

void CollectiveLayer::check() const { Wire::require_in_step(*parts_->collectives); }

const LayerSpec& CollectiveLayer::spec() const { return parts_->shard; }

}  // namespace moefuse
