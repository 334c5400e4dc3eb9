#include <gmock/gmock.h>

#include "core/refusal.h"
#include "core/validate.h"

namespace moefuse::calls {
namespace {

using enum DType;
using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

// Valid arguments for every operation, with T 4, H 32, E 8 and k 2.
struct Call {
  LayerSpec spec = {
      .router_weight = Tensor::empty(kF32, {8, 32}),
      .routing = {.num_experts = 8, .top_k = 2},
      .experts = {Tensor::empty(kF32, {8, 64, 32}), Tensor::empty(kF32, {8, 32, 32})}};
  Tensor wide = Tensor::empty(kF32, {4, 64});
  Tensor x = wide.slice(1, 0, 32);
  Tensor out = Tensor::empty(kF32, {4, 32});
  Tensor logits = Tensor::empty(kF32, {4, 8});
  Tensor bias = Tensor::empty(kF32, {8});
  Tensor ids = Tensor::empty(kI32, {4, 2});
  Tensor weights = Tensor::empty(kF32, {4, 2});
  Tensor longs = Tensor::empty(kI64, {8});
  Extras extras;

  void route() const { validate_route_call(logits, spec.routing, bias, {ids, weights}); }
  void experts() const { validate_experts_call(spec.experts, x, {ids, weights}, out); }
  void layer() const { validate_layer_call(spec, x, out, extras); }
  void router() const { validate_router_call(spec, x, {ids, weights}, extras); }

  void set_slots(std::int64_t k) {
    ids = Tensor::empty(kI64, {4, k});
    weights = Tensor::empty(kBF16, {4, k});
  }
};

using Operation = void (Call::*)() const;

// The verdict on a valid call after one change.
template <Operation kOperation>
std::string verdict(void (*change)(Call&)) {
  Call call;
  change(call);
  return refusal([&] { (call.*kOperation)(); });
}

constexpr auto routing = verdict<&Call::route>;
constexpr auto experts = verdict<&Call::experts>;
constexpr auto layer = verdict<&Call::layer>;
constexpr auto router = verdict<&Call::router>;

TEST(ValidateCall, HiddenStates) {
  EXPECT_EQ(layer([](auto& s) { s.x.strides[0] = 0; }), kAccepted);
  EXPECT_EQ(layer([](auto& s) { s.x.dtype = s.out.dtype = kF16; }), kAccepted);
  EXPECT_EQ(layer([](auto& s) {
              s.x = Tensor::empty(kF32, {1, 4, 32});
            }),
            "x: expected shape [T, H], got [1, 4, 32]");
  EXPECT_EQ(layer([](auto& s) { s.x.shape[0] = -1; }), "x: expected shape [T, H], got [-1, 32]");
  EXPECT_EQ(layer([](auto& s) { s.x = s.wide; }),
            "x: expected shape [T, H] = [4, 32], got [4, 64]");
  EXPECT_EQ(layer([](auto& s) { s.x.dtype = kI32; }),
            "x: expected dtype float32, float16 or bfloat16, got int32");
  EXPECT_EQ(layer([](auto& s) { s.x.device = Device::cuda(); }),
            "x: expected device cpu, like the weights, got cuda:0");
  EXPECT_EQ(layer([](auto& s) { s.out.shape[0] = 3; }),
            "out: expected shape [T, H] = [4, 32], got [3, 32]");
  EXPECT_EQ(layer([](auto& s) { s.out.dtype = kBF16; }),
            "out: expected dtype float32, like x, got bfloat16");
}

TEST(ValidateCall, OutputIsXOrApartFromIt) {
  EXPECT_EQ(layer([](auto& s) { s.out = s.x; }), kAccepted);
  EXPECT_EQ(layer([](auto& s) { s.out = s.wide.slice(1, 32, 64); }), kAccepted);
  EXPECT_EQ(layer([](auto& s) { s.out = s.wide.slice(1, 31, 63); }),
            "out: expected x itself or memory apart from it, got a view that partly overlaps x");
  EXPECT_EQ(layer([](auto& s) { s.out.data = s.x.data; }),
            "out: expected x itself or memory apart from it, got a view that partly overlaps x");
  EXPECT_EQ(layer([](auto& s) {
              s.out = s.x;
              s.out.data = s.x[1].data;
            }),
            "out: expected x itself or memory apart from it, got a view that partly overlaps x");
  EXPECT_EQ(layer([](auto& s) {
              s.x = s.out = s.x.slice(0, 0, 1);
              s.out.strides[0] = 7;
            }),
            kAccepted);
  EXPECT_EQ(layer([](auto& s) { s.out.strides[0] = 31; }),
            "out: expected rows that do not overlap, got shape [4, 32] with strides [31, 1]");
  EXPECT_EQ(layer([](auto& s) {
              s.x.strides[0] = 0;
              s.out = s.x;
            }),
            "out: expected rows that do not overlap, got shape [4, 32] with strides [0, 1]");
}

TEST(ValidateCall, ChoiceThatIsRead) {
  EXPECT_EQ(experts([](auto& s) { s.set_slots(32); }), kAccepted);
  EXPECT_EQ(experts([](auto& s) {
              s.set_slots(1);
              s.ids.strides[1] = 4;
            }),
            kAccepted);
  EXPECT_EQ(experts([](auto& s) { s.set_slots(0); }),
            "ids: expected shape [T, k] with k from 1 to 32, got [4, 0]");
  EXPECT_EQ(experts([](auto& s) { s.set_slots(33); }),
            "ids: expected shape [T, k] with k from 1 to 32, got [4, 33]");
  EXPECT_EQ(experts([](auto& s) { s.ids = s.ids[0]; }), "ids: expected shape [T, k], got [2]");
  EXPECT_EQ(experts([](auto& s) { s.ids.shape[0] = 3; }),
            "ids: expected shape [T, k] = [4, 2], got [3, 2]");
  EXPECT_EQ(experts([](auto& s) { s.ids.dtype = kF32; }),
            "ids: expected dtype int32 or int64, got float32");
  EXPECT_EQ(experts([](auto& s) { s.weights.shape[1] = 1; }),
            "weights: expected shape [T, k] = [4, 2], got [4, 1]");
  EXPECT_EQ(experts([](auto& s) { s.weights.dtype = kI32; }),
            "weights: expected dtype float32, float16 or bfloat16, got int32");
  EXPECT_EQ(experts([](auto& s) { s.ids.data = s.out.data; }),
            "out: expected memory apart from ids, got a view that overlaps ids");
  EXPECT_EQ(experts([](auto& s) { s.weights.data = s.out[3].data; }),
            "out: expected memory apart from weights, got a view that overlaps weights");
}

TEST(ValidateCall, Logits) {
  EXPECT_EQ(routing([](auto& s) { s.logits = s.wide.slice(1, 3, 11); }), kAccepted);
  EXPECT_EQ(routing([](auto& s) { s.spec.routing.top_k = 0; }),
            "top_k: expected 1 to 8 (num_experts), got 0");
  EXPECT_EQ(routing([](auto& s) { s.logits = s.bias; }), "logits: expected shape [T, E], got [8]");
  EXPECT_EQ(routing([](auto& s) { s.logits = s.x; }),
            "logits: expected shape [T, E] = [4, 8], got [4, 32]");
  EXPECT_EQ(routing([](auto& s) { s.logits.dtype = kI32; }),
            "logits: expected dtype float32, float16 or bfloat16, got int32");
  EXPECT_EQ(routing([](auto& s) { s.bias.dtype = kF16; }),
            "selection_bias: expected dtype float32, got float16");
}

TEST(ValidateCall, ChoiceThatIsWritten) {
  EXPECT_EQ(routing([](auto& s) { s.ids.dtype = kF32; }),
            "ids: expected dtype int32 or int64, got float32");
  EXPECT_EQ(routing([](auto& s) { s.weights.dtype = kBF16; }),
            "weights: expected dtype float32, got bfloat16");
  EXPECT_EQ(routing([](auto& s) { s.ids.shape[1] = 1; }),
            "ids: expected shape [T, k] = [4, 2], got [4, 1]");
  EXPECT_EQ(routing([](auto& s) { s.ids.strides[0] = 1; }),
            "ids: expected rows that do not overlap, got shape [4, 2] with strides [1, 1]");
  EXPECT_EQ(routing([](auto& s) { s.weights.data = s.logits.data; }),
            "weights: expected memory apart from logits, got a view that overlaps logits");
  EXPECT_EQ(routing([](auto& s) { s.weights.data = s.ids.data; }),
            "weights: expected memory apart from ids, got a view that overlaps ids");
  EXPECT_EQ(routing([](auto& s) { s.weights.data = s.bias.data; }),
            "selection_bias: expected memory apart from weights, got a view that overlaps weights");
  EXPECT_EQ(router([](auto& s) { s.ids.data = s.x.data; }),
            "ids: expected memory apart from x, got a view that overlaps x");
}

TEST(ValidateCall, NoTokensNeedNoDataAndNoStrides) {
  Call call;
  for (Tensor* tensor : {&call.x, &call.out, &call.logits, &call.ids, &call.weights}) {
    tensor->data = nullptr;
    tensor->shape[0] = 0;
    tensor->strides = {0, 0};
  }
  for (const Operation operation : {&Call::route, &Call::experts, &Call::layer, &Call::router}) {
    EXPECT_EQ(refusal([&] { (call.*operation)(); }), kAccepted);
  }
}

void expect_memory_checks(Operation operation, const std::string& name, Tensor Call::*argument) {
  Call call;
  Tensor& tensor = call.*argument;
  const Tensor good = tensor;
  const auto outcome = [&] {
    std::string message = refusal([&] { (call.*operation)(); });
    tensor = good;
    return message;
  };
  EXPECT_EQ(outcome(), kAccepted);
  tensor.data = nullptr;
  EXPECT_THAT(outcome(), StartsWith(name + ": expected data for shape"));
  tensor.data = static_cast<std::byte*>(good.data) + 2;
  EXPECT_THAT(outcome(), StartsWith(name + ": expected " + to_string(good.dtype) +
                                    " data aligned to 4 bytes"));
  tensor.strides[good.rank() - 1] = 2;
  EXPECT_THAT(outcome(), StartsWith(name + ": expected stride 1 on the last axis"));
  tensor.device = Device::cuda(1);
  EXPECT_THAT(outcome(), AllOf(HasSubstr(name), HasSubstr("cuda:1")));
}

TEST(ValidateCall, NamesAnyTensorThatIsNullMisalignedStridedOrElsewhere) {
  expect_memory_checks(&Call::route, "logits", &Call::logits);
  expect_memory_checks(&Call::route, "selection_bias", &Call::bias);
  for (const Operation operation : {&Call::route, &Call::experts, &Call::router}) {
    expect_memory_checks(operation, "ids", &Call::ids);
    expect_memory_checks(operation, "weights", &Call::weights);
  }
  for (const Operation operation : {&Call::experts, &Call::layer, &Call::router}) {
    expect_memory_checks(operation, "x", &Call::x);
  }
  expect_memory_checks(&Call::experts, "out", &Call::out);
  expect_memory_checks(&Call::layer, "out", &Call::out);
}

TEST(ValidateCall, ExtrasFitTheLayer) {
  EXPECT_THAT(layer([](auto& s) { s.spec.router_weight = s.wide; }),
              StartsWith("router_input: expected one"));
  EXPECT_THAT(router([](auto& s) { s.spec.expert_table = s.ids; }),
              StartsWith("token_ids: expected one"));
  EXPECT_EQ(layer([](auto& s) { s.extras.replay = s.spec.expert_table = s.ids; }), kAccepted);
  EXPECT_THAT(layer([](auto& s) { s.extras.token_ids = s.longs; }),
              StartsWith("token_ids: expected none"));
  EXPECT_THAT(layer([](auto& s) { s.extras.bias_rows = s.longs; }),
              StartsWith("bias_rows: expected none"));
  EXPECT_THAT(router([](auto& s) { s.extras.record.emplace(); }),
              StartsWith("record: expected none"));
}

TEST(ValidateCall, ExtrasHaveTheirShapes) {
  EXPECT_EQ(layer([](auto& s) { s.extras.router_input = s.wide; }),
            "router_input: expected shape [T, router width] = [4, 32], got [4, 64]");
  EXPECT_EQ(layer([](auto& s) {
              s.spec.expert_table = s.ids;
              s.extras.token_ids = s.longs;
            }),
            "token_ids: expected shape [T] = [4], got [8]");
  EXPECT_EQ(layer([](auto& s) {
              s.spec.selection_bias = s.logits;
              s.extras.bias_rows = s.longs;
            }),
            "bias_rows: expected shape [T] = [4], got [8]");
  EXPECT_EQ(layer([](auto& s) { s.extras.replay = s.weights; }),
            "replay: expected dtype int32 or int64, got float32");
  EXPECT_EQ(layer([](auto& s) { s.extras.counts = s.bias; }),
            "counts: expected dtype int64, got float32");
  EXPECT_EQ(layer([](auto& s) {
              s.extras.record = {s.ids, s.logits};
            }),
            "record.weights: expected shape [T, k] = [4, 2], got [4, 8]");
}

TEST(ValidateCall, ExtrasAreApartFromOutputs) {
  const auto apart = [](const std::string& output, const std::string& other) {
    return StartsWith(output + ": expected memory apart from " + other);
  };
  EXPECT_THAT(router([](auto& s) { s.extras.replay = s.ids; }), apart("ids", "replay"));
  EXPECT_THAT(layer([](auto& s) {
                s.extras.record = {s.ids, s.out.slice(1, 0, 2)};
              }),
              apart("out", "record.weights"));
  EXPECT_THAT(layer([](auto& s) { s.extras.counts = Tensor::view(s.x.data, kI64, {8}); }),
              apart("counts", "x"));
  EXPECT_THAT(layer([](auto& s) {
                s.out = s.wide.slice(1, 32, 64);
                s.extras.router_input = s.wide.slice(1, 16, 48);
              }),
              apart("out", "router_input"));
}

}  // namespace
}  // namespace moefuse::calls
