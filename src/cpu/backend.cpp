#include "cpu/backend.h"

#include <algorithm>
#include <array>
#include <utility>

#include "cpu/experts.h"
#include "cpu/parallel.h"
#include "cpu/router.h"
#include "cpu/simd/rows.h"
#include "cpu/workspace.h"
#include "math/scores.h"

namespace moefuse::cpu {
namespace {

// Longer inputs run in chunks. Each reads the weights again, so it should give experts dozens of
// tokens: this is about 800 tokens of DeepSeek-V3.
constexpr std::int64_t kChunkBytes = std::int64_t{256} << 20;

// Entry `index` of a row of I32 or I64, or `kSkipped` if it is outside `[0, count)`.
std::int64_t load_id(const Tensor& ids, std::int64_t row, std::int64_t index, std::int64_t count) {
  const std::int64_t id = ids.dtype == DType::kI32 ? row_of<std::int32_t>(ids, row)[index]
                                                   : row_of<std::int64_t>(ids, row)[index];
  return id >= 0 && id < count ? id : Slot::kSkipped;
}

void load_experts(const Tensor& ids, std::int64_t row, int num_experts, std::span<Slot> slots) {
  for (std::int64_t i = 0; i < std::ssize(slots); ++i) {
    slots[i].expert = static_cast<std::int32_t>(load_id(ids, row, i, num_experts));
  }
}

void load_choice(const Choice& choice, std::int64_t token, int num_experts, std::span<Slot> slots) {
  load_experts(choice.ids, token, num_experts, slots);
  for (std::int64_t i = 0; i < std::ssize(slots); ++i) {
    load_row(choice.weights, token, i, {&slots[i].weight, 1});
  }
}

bool is_skipped(const Extras& extras, std::int64_t token) {
  return extras.skip && row_of<std::uint8_t>(*extras.skip, 0)[token] != 0;
}

// From the replayed ids, the table or the ranking. Slots that none of them fills stay skipped.
void fill_slots(const Router& router, const Extras& extras, std::int64_t token,
                std::span<const float> logits, std::span<Slot> slots) {
  const Routing& routing = router.routing;
  const auto take = [&](const Tensor& ids, std::int64_t row) {
    load_experts(ids, row, routing.num_experts, slots);
    weigh(logits, routing, slots);
  };
  std::ranges::fill(slots, Slot{});
  if (is_skipped(extras, token)) return;
  if (extras.replay) {
    take(*extras.replay, token);
  } else if (router.expert_table && extras.token_ids) {
    const std::int64_t row = load_id(*extras.token_ids, 0, token, router.expert_table->shape[0]);
    if (row != Slot::kSkipped) take(*router.expert_table, row);
  } else if (router.selection_bias) {
    const Tensor& bias = *router.selection_bias;
    const std::int64_t row =
        extras.bias_rows ? load_id(*extras.bias_rows, 0, token, bias.shape[0]) : 0;
    if (row != Slot::kSkipped) choose(logits, routing, row_of<float>(bias, row), slots);
  } else {
    choose(logits, routing, nullptr, slots);
  }
}

void scale_slots(const Tensor& expert_scale, std::span<Slot> slots) {
  for (Slot& slot : slots) {
    if (slot.expert == Slot::kSkipped) continue;
    float scale = 0;
    load_row(expert_scale, 0, slot.expert, {&scale, 1});
    slot.weight *= scale;
  }
}

// Turns ids into places among the experts that are held here.
void map_slots(const Tensor& expert_map, int num_experts, std::span<Slot> slots) {
  for (Slot& slot : slots) {
    if (slot.expert == Slot::kSkipped) continue;
    slot.expert = static_cast<std::int32_t>(load_id(expert_map, 0, slot.expert, num_experts));
  }
}

// Calls on several threads may share their counters.
void count_slots(std::span<const Slot> slots, const Tensor& counts) {
  for (const Slot& slot : slots) {
    if (slot.expert == Slot::kSkipped) continue;
    std::int64_t& count = row_of<std::int64_t>(counts, 0)[slot.expert];
#pragma omp atomic
    ++count;
  }
}

void store_choice(std::span<const Slot> slots, const Choice& choice, std::int64_t token) {
  for (std::size_t i = 0; i < slots.size(); ++i) {
    if (choice.ids.dtype == DType::kI64) {
      row_of<std::int64_t>(choice.ids, token)[i] = slots[i].expert;
    } else {
      row_of<std::int32_t>(choice.ids, token)[i] = slots[i].expert;
    }
    row_of<float>(choice.weights, token)[i] = slots[i].weight;
  }
}

// Adjacent tokens of one call. They are copied on the way in, which is why `out` may be `x`.
class Chunk {
 public:
  Chunk(Workspace& work, const Tensor& x, std::int64_t first, std::int64_t count,
        std::int64_t top_k)
      : work_(work), first_(first), top_k_(top_k), x_(load(x, count, work_.x)) {
    work_.slots.resize(count * top_k);
  }

  void route(const Router& router, const Extras& extras) {
    const Rows logits = logits_for(router, extras);
    parallel_for(x_.count, kTokenGrain, [&](std::int64_t t) {
      fill_slots(router, extras, first_ + t, logits[t], slots_of(t));
      if (router.expert_scale) scale_slots(*router.expert_scale, slots_of(t));
    });
    if (extras.record) write(*extras.record);
    if (extras.counts) count_slots(work_.slots, *extras.counts);
  }

  void read(const Choice& choice, int num_ids, const Extras& extras) {
    for (std::int64_t t = 0; t < x_.count; ++t) {
      load_choice(choice, first_ + t, is_skipped(extras, first_ + t) ? 0 : num_ids, slots_of(t));
    }
  }

  void write(const Choice& choice) {
    for (std::int64_t t = 0; t < x_.count; ++t) store_choice(slots_of(t), choice, first_ + t);
  }

  void write_shared_weights(const Tensor& gate, const Tensor& weights) {
    work_.shared_slots.resize(x_.count);
    gate_shared(gate);
    for (std::int64_t t = 0; t < x_.count; ++t) {
      row_of<float>(weights, 0)[first_ + t] = work_.shared_slots[t].weight;
    }
  }

  void run_experts(const LayerParts& parts, const Tensor& out, const Extras& extras) {
    const Bank& routed = parts.routed;
    if (routed.expert_map) map_slots(*routed.expert_map, routed.num_experts(), work_.slots);
    work_.routed.run(routed, x_, work_.slots);
    if (parts.shared) {
      work_.shared_slots.assign(x_.count, {.expert = 0, .weight = 1.0F});
      if (parts.router->shared_gate) gate_shared(*parts.router->shared_gate);
      work_.shared.run(*parts.shared, x_, work_.shared_slots);
    }
    parallel_for(x_.count, kTokenGrain, [&](std::int64_t t) {
      const std::span<float> sum = x_[t];  // The input has served.
      std::fill(sum.begin(), sum.end(), 0.0F);
      if (!is_skipped(extras, first_ + t)) {
        work_.routed.add_outputs(t, sum);
        for (float& value : sum) value *= routed.output_scale;
        if (parts.shared) work_.shared.add_outputs(t, sum);
      }
      store_row(sum, out, first_ + t);
    });
  }

 private:
  Rows load(const Tensor& tensor, std::int64_t count, RowStore& store) const {
    const Rows rows = store.take(count, tensor.shape[1]);
    parallel_for(count, kTokenGrain,
                 [&](std::int64_t t) { load_row(tensor, first_ + t, 0, rows[t]); });
    return rows;
  }

  Rows logits_for(const Router& router, const Extras& extras) {
    if (extras.logits) return load(*extras.logits, x_.count, work_.logits);
    const Rows input =
        extras.router_input ? load(*extras.router_input, x_.count, work_.router_input) : x_;
    const Rows logits = work_.logits.take(x_.count, router.routing.num_experts);
    compute_logits(*router.weight, router.logit_bias, input, logits);
    return logits;
  }

  void gate_shared(const Tensor& gate) {
    const Rows logits = work_.logits.take(x_.count, 1);
    compute_logits(gate, std::nullopt, x_, logits);
    for (std::int64_t t = 0; t < x_.count; ++t)
      work_.shared_slots[t].weight = math::sigmoid(logits[t][0]);
  }

  std::span<Slot> slots_of(std::int64_t token) {
    return std::span(work_.slots).subspan(token * top_k_, top_k_);
  }

  Workspace& work_;
  std::int64_t first_;
  std::int64_t top_k_;
  Rows x_;
};

// `bytes_per_token` leaves out the copy of x.
template <typename Body>
void for_each_chunk(const Tensor& x, std::int64_t top_k, std::int64_t bytes_per_token,
                    const Body& body) {
  bytes_per_token += x.shape[1] * std::int64_t{sizeof(float)};
  const std::int64_t tokens = x.shape[0];
  const std::int64_t size =
      ceil_div(tokens, ceil_div(tokens, ceil_div(kChunkBytes, bytes_per_token)));
  // A call that throws frees it, since whoever handles `std::bad_alloc` needs memory too.
  std::unique_ptr<Workspace> work = take_workspace();
  for (std::int64_t first = 0; first < tokens; first += size) {
    body(Chunk(*work, x, first, std::min(size, tokens - first), top_k));
  }
  leave_workspace(std::move(work));
}

class Runner final : public detail::Runner {
 public:
  explicit Runner(LayerParts parts) : parts_(std::move(parts)) {}

  void run_experts(const Tensor& x, const Choice& choice, const Tensor& out, Stream /*stream*/,
                   const Extras& extras) const override {
    run(x, choice.ids.shape[1], out, extras,
        [&](Chunk& chunk) { chunk.read(choice, parts_.routed.num_ids, extras); });
  }

  void run_layer(const Tensor& x, const Tensor& out, Stream /*stream*/,
                 const Extras& extras) const override {
    const Router& router = parts_.router.value();
    run(x, router.routing.top_k, out, extras, [&](Chunk& chunk) { chunk.route(router, extras); });
  }

 private:
  void run(const Tensor& x, std::int64_t top_k, const Tensor& out, const Extras& extras,
           const auto& fill_slots) const {
    const std::int64_t bytes = parts_.routed.num_ids * std::int64_t{sizeof(float)} +
                               top_k * ExpertPass::bytes_per_slot(parts_.routed) +
                               (parts_.shared ? ExpertPass::bytes_per_slot(*parts_.shared) : 0);
    for_each_chunk(x, top_k, bytes, [&](Chunk chunk) {
      fill_slots(chunk);
      chunk.run_experts(parts_, out, extras);
    });
  }

  LayerParts parts_;
  std::shared_ptr<void> workspaces_ = share_workspaces();
};

class RouterRunner final : public detail::RouterRunner {
 public:
  explicit RouterRunner(Router router) : router_(std::move(router)) {}

  void route(const Tensor& x, const Choice& choice, Stream /*stream*/,
             const Extras& extras) const override {
    const std::int64_t bytes = router_.routing.num_experts * std::int64_t{sizeof(float)};
    for_each_chunk(x, router_.routing.top_k, bytes, [&](Chunk chunk) {
      chunk.route(router_, extras);
      chunk.write(choice);
    });
  }

  void gate_shared(const Tensor& x, const Tensor& weights, Stream /*stream*/) const override {
    for_each_chunk(x, 1, 0, [&](Chunk chunk) {
      chunk.write_shared_weights(router_.shared_gate.value(), weights);
    });
  }

 private:
  Router router_;
  std::shared_ptr<void> workspaces_ = share_workspaces();
};

}  // namespace

void route(const Tensor& logits, const Routing& routing,
           const std::optional<Tensor>& selection_bias, const Choice& choice) {
  parallel_for(logits.shape[0], kTokenGrain, [&](std::int64_t token) {
    std::array<float, kMaxExperts> row_storage;
    std::array<Slot, kMaxTopK> slot_storage;
    const std::span row = std::span(row_storage).first(routing.num_experts);
    const std::span slots = std::span(slot_storage).first(routing.top_k);
    load_row(logits, token, 0, row);
    choose(row, routing, selection_bias ? row_of<float>(*selection_bias, 0) : nullptr, slots);
    store_choice(slots, choice, token);
  });
}

std::unique_ptr<detail::Runner> make_runner(LayerParts parts) {
  return std::make_unique<Runner>(std::move(parts));
}

std::unique_ptr<detail::RouterRunner> make_runner(Router router) {
  return std::make_unique<RouterRunner>(std::move(router));
}

}  // namespace moefuse::cpu
