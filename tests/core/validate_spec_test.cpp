#include <gmock/gmock.h>

#include <limits>
#include <utility>
#include <vector>

#include "core/refusal.h"
#include "core/validate.h"

namespace moefuse {
namespace {

using enum DType;
using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr Device kGpu = Device::cuda(1);

Tensor shaped(DType dtype, const Dims& shape) { return Tensor::view(nullptr, dtype, shape); }

// The widths are not multiples of 128, so the scales' shapes are rounded up.
ExpertsSpec fp8_experts(std::int64_t count) {
  return {.gate_up = shaped(kF8E4M3, {count, 320, 288}),
          .down = shaped(kF8E4M3, {count, 288, 160}),
          .gate_up_scale = shaped(kF32, {count, 4, 3}),
          .down_scale = shaped(kF32, {count, 3, 2}),
          .gate_up_bias = shaped(kBF16, {count, 320}),
          .down_bias = shaped(kF16, {count, 288})};
}

LayerSpec full_layer() {
  return {.router_weight = shaped(kBF16, {8, 288}),
          .routing = {.num_experts = 8, .top_k = 2},
          .experts = fp8_experts(8),
          .selection_bias = shaped(kF32, {8}),
          .logit_bias = shaped(kBF16, {8}),
          .shared = fp8_experts(1)};
}

template <typename Spec>
std::string verdict(Spec spec, void (*change)(Spec&)) {
  change(spec);
  return refusal([&] { validate(spec); });
}

// Each gives the verdict on a valid spec after one change.
std::string routing(void (*change)(Routing&)) {
  return verdict({.num_experts = 64, .top_k = 8, .num_groups = 8, .top_groups = 4}, change);
}
std::string activation(void (*change)(Activation&)) { return verdict({}, change); }
std::string experts(void (*change)(ExpertsSpec&)) { return verdict(fp8_experts(8), change); }
std::string layer(void (*change)(LayerSpec&)) { return verdict(full_layer(), change); }

TEST(ValidateRouting, Counts) {
  EXPECT_EQ(routing([](auto& s) { s = {.num_experts = 1024, .top_k = 32}; }), kAccepted);
  EXPECT_EQ(routing([](auto& s) { s = {.num_experts = 1, .top_k = 1}; }), kAccepted);
  EXPECT_EQ(routing([](auto& s) { s.num_experts = 0; }),
            "num_experts: expected 1 to 1024 (the limit), got 0");
  EXPECT_EQ(routing([](auto& s) { s.num_experts = 1025; }),
            "num_experts: expected 1 to 1024 (the limit), got 1025");
  EXPECT_EQ(routing([](auto& s) { s.top_k = 0; }), "top_k: expected 1 to 32 (the limit), got 0");
  EXPECT_EQ(routing([](auto& s) { s.top_k = 33; }), "top_k: expected 1 to 32 (the limit), got 33");
  EXPECT_EQ(routing([](auto& s) { s.num_experts = 7; }),
            "top_k: expected 1 to 7 (num_experts), got 8");
}

TEST(ValidateRouting, Groups) {
  EXPECT_EQ(routing([](auto& s) { s.top_groups = 1; }), kAccepted);
  EXPECT_EQ(routing([](auto& s) { s.group_top = 8; }), kAccepted);
  EXPECT_EQ(routing([](auto& s) { s.num_groups = 0; }),
            "num_groups: expected a divisor of num_experts = 64, got 0");
  EXPECT_EQ(routing([](auto& s) { s.num_groups = 7; }),
            "num_groups: expected a divisor of num_experts = 64, got 7");
  EXPECT_EQ(routing([](auto& s) { s.top_groups = 0; }),
            "top_groups: expected 1 to 8 (num_groups), got 0");
  EXPECT_EQ(routing([](auto& s) { s.top_groups = 9; }),
            "top_groups: expected 1 to 8 (num_groups), got 9");
  EXPECT_EQ(routing([](auto& s) { s.num_groups = 64; }),
            "top_groups: expected enough groups of size 1 to hold top_k = 8, got 4");
  EXPECT_EQ(routing([](auto& s) { s.group_top = 0; }),
            "group_top: expected 1 to 8 (the experts in a group), got 0");
  EXPECT_EQ(routing([](auto& s) { s.group_top = 9; }),
            "group_top: expected 1 to 8 (the experts in a group), got 9");
}

TEST(ValidateRouting, Parameters) {
  EXPECT_EQ(routing([](auto& s) { s.score = Score{9}; }),
            "score: expected a value of moefuse::Score, got 9");
  EXPECT_EQ(routing([](auto& s) { s.norm_min = -1; }),
            "norm_min: expected a finite number from 0 up, got -1");
  EXPECT_EQ(routing([](auto& s) { s.norm_eps = kNan; }),
            "norm_eps: expected a finite number from 0 up, got nan");
  EXPECT_EQ(routing([](auto& s) { s.scale = kInfinity; }),
            "scale: expected a finite number, got inf");
}

TEST(ValidateActivation, Parameters) {
  EXPECT_EQ(activation([](auto& s) { s = Activation::named("swigluoai"); }), kAccepted);
  EXPECT_EQ(activation([](auto& s) { s = {.clamp = 4.0F, .clamp_after = true}; }), kAccepted);
  EXPECT_EQ(activation([](auto& s) { s.kind = ActivationKind{9}; }),
            "activation: expected a value of moefuse::ActivationKind, got 9");
  EXPECT_EQ(activation([](auto& s) { s.alpha = kNan; }),
            "alpha: expected a finite number, got nan");
  EXPECT_EQ(activation([](auto& s) { s.up_bias = -kInfinity; }),
            "up_bias: expected a finite number, got -inf");
  EXPECT_EQ(activation([](auto& s) { s.clamp = 0.0F; }),
            "clamp: expected a finite number above 0, or none, got 0");
  EXPECT_EQ(activation([](auto& s) { s.clamp = kInfinity; }),
            "clamp: expected a finite number above 0, or none, got inf");
  EXPECT_EQ(activation([](auto& s) { s.clamp_after = true; }),
            "clamp_after: expected a clamp to go with it, got none");
}

TEST(ValidateExperts, Shapes) {
  EXPECT_EQ(experts([](auto& s) { s = fp8_experts(1024); }), kAccepted);
  EXPECT_EQ(experts([](auto& s) { s = {}; }), "gate_up: expected shape [E, 2I, H], got []");
  EXPECT_EQ(experts([](auto& s) { s = fp8_experts(0); }),
            "gate_up: expected 1 to 1024 experts, got shape [0, 320, 288]");
  EXPECT_EQ(experts([](auto& s) { s = fp8_experts(1025); }),
            "gate_up: expected 1 to 1024 experts, got shape [1025, 320, 288]");
  EXPECT_EQ(
      experts([](auto& s) { s.gate_up.shape[1] = 321; }),
      "gate_up: expected shape [E, 2I, H], with as many up rows as gate rows, got [8, 321, 288]");
  EXPECT_EQ(experts([](auto& s) { s.gate_up.shape[1] = 80; }),
            "gate_up: expected I to be a multiple of 16 from 16 to 1048576, got 40 in shape [8, "
            "80, 288]");
  EXPECT_EQ(experts([](auto& s) {
              s.gate_up = shaped(kI4x2, {8, 96, 144});
            }),
            "gate_up: expected I to be a multiple of 32 from 32 to 1048576, got 48 in shape [8, "
            "96, 144]");
  EXPECT_EQ(
      experts([](auto& s) { s.gate_up.shape[2] = 0; }),
      "gate_up: expected H to be a multiple of 32 from 32 to 1048576, got 0 in shape [8, 320, 0]");
  EXPECT_EQ(experts([](auto& s) { s.gate_up.shape[2] = 1LL << 32; }),
            "gate_up: expected H to be a multiple of 32 from 32 to 1048576, got 4294967296 in "
            "shape [8, 320, 4294967296]");
  EXPECT_EQ(experts([](auto& s) {
              s.down.shape = {8, 160, 288};
            }),
            "down: expected shape [E, H, I] = [8, 288, 160], got [8, 160, 288]");
  EXPECT_EQ(experts([](auto& s) { s.gate_up_bias->shape[1] = 160; }),
            "gate_up_bias: expected shape [E, 2I] = [8, 320], got [8, 160]");
  EXPECT_EQ(experts([](auto& s) { s.down_bias->shape = {288}; }),
            "down_bias: expected shape [E, H] = [8, 288], got [288]");
}

TEST(ValidateExperts, DTypesAndScales) {
  EXPECT_THAT(experts([](auto& s) { s.gate_up.dtype = kI32; }),
              testing::MatchesRegex("gate_up: expected dtype float32, float16, .*, got int32"));
  EXPECT_EQ(experts([](auto& s) { s.down.dtype = kBF16; }),
            "down: expected dtype float8_e4m3fn, like gate_up, got bfloat16");
  EXPECT_EQ(experts([](auto& s) { s.down_bias->dtype = kF8E4M3; }),
            "down_bias: expected dtype float32, float16 or bfloat16, got float8_e4m3fn");
  EXPECT_EQ(experts([](auto& s) { s.gate_up.dtype = s.down.dtype = kF16; }),
            "gate_up_scale: expected none with float16 weights, got shape [8, 4, 3]");
  EXPECT_EQ(
      experts([](auto& s) { s.down_scale.reset(); }),
      "down_scale: expected shape [E, ceil(H/R), ceil(I/C)] with R = 1, 32, 64, 128 or all rows "
      "and C "
      "= 32, 64, 128 or all columns, for float8_e4m3fn weights of shape [8, 288, 160], got none");
  EXPECT_EQ(experts([](auto& s) { s.down_scale->dtype = kI32; }),
            "down_scale: expected dtype float32, float16, bfloat16 or float8_e8m0fnu, got int32");
}

TEST(ValidateExperts, ScalesFitABlock) {
  const auto check = [](const Dims& shape, bool interleaved = false) {
    ExpertsSpec spec = fp8_experts(8);
    spec.gate_up_scale = shaped(kF8E8M0, shape);
    spec.interleaved = interleaved;
    return refusal([&] { validate(spec); });
  };
  for (const Dims& shape :
       {Dims{8, 10, 9}, {8, 6, 5}, {8, 320, 9}, {8, 320, 1}, {8, 2, 1}, {8, 1, 1}}) {
    EXPECT_EQ(check(shape), kAccepted);
  }
  // Blocks that straddle gate and up, blocks of 48, groups of 16, and other experts or axes.
  for (const Dims& shape : {Dims{8, 3, 3}, {8, 8, 6}, {8, 320, 18}, {8, 0, 0}, {7, 4, 3}, {8, 1}}) {
    EXPECT_THAT(check(shape), StartsWith("gate_up_scale: expected shape [E, 2 ceil(I/R)"));
  }
  EXPECT_EQ(check({8, 320, 9}, true), kAccepted);
  for (const Dims& shape : {Dims{8, 10, 9}, {8, 4, 3}, {8, 3, 3}, {8, 2, 1}}) {
    EXPECT_THAT(check(shape, true), HasSubstr("interleaved"));
  }
}

TEST(ValidateExperts, Options) {
  EXPECT_EQ(experts([](auto& s) { s.gate_up.dtype = s.down.dtype = kI4x2; }),
            "down: expected shape [E, H, I/2] = [8, 576, 80], got [8, 288, 160]");
  EXPECT_EQ(experts([](auto& s) { s.activation = Activation::named("relu2"); }),
            "down: expected shape [E, H, I] = [8, 288, 320], got [8, 288, 160]");
  EXPECT_EQ(experts([](auto& s) {
              s.activation = Activation::named("relu2");
              s.interleaved = true;
            }),
            "interleaved: expected an activation with a gate, got relu2");
  EXPECT_EQ(experts([](auto& s) { s.identity_experts = 1017; }),
            "identity_experts: expected 0 to 1016 beside 8 experts, got 1017");
  EXPECT_EQ(activation([](auto& s) { s = {.kind = ActivationKind::kGeGlu, .clamp = 1.0F}; }),
            "clamp: expected the activation swiglu to go with it, got geglu");
  EXPECT_EQ(activation([](auto& s) { s.up_cap = 1.0F; }),
            "up_cap: expected the activation situ to go with it, got swiglu");
  EXPECT_EQ(activation([](auto& s) { s = {.kind = ActivationKind::kSitu, .gate_cap = 0.0F}; }),
            "gate_cap: expected a finite number above 0, or none, got 0");
}

TEST(ValidateExperts, Strides) {
  EXPECT_EQ(experts([](auto& s) { s.gate_up.strides = {1 << 20, 512, 1}; }), kAccepted);
  EXPECT_EQ(experts([](auto& s) {
              s.down.strides = {46080, 1, 288};
            }),
            "down: expected stride 1 on the last axis, got strides [46080, 1, 288]; pass a "
            "contiguous copy");
  EXPECT_EQ(experts([](auto& s) { s.gate_up.strides = {}; }),
            "gate_up: expected a stride for each axis of [8, 320, 288], got strides []");
}

TEST(ValidateLayer, Router) {
  EXPECT_EQ(layer([](auto& s) { s.shared.reset(); }), kAccepted);
  EXPECT_EQ(layer([](auto& s) { s.routing.top_k = 9; }),
            "top_k: expected 1 to 8 (num_experts), got 9");
  EXPECT_EQ(layer([](auto& s) { s.routing.num_experts = 16; }),
            "num_experts: expected 8, the experts in gate_up, got 16");
  EXPECT_EQ(layer([](auto& s) {
              s.router_weight.shape = {288, 8};
            }),
            "router_weight: expected shape [E, H] = [8, 288], got [288, 8]");
  EXPECT_EQ(layer([](auto& s) { s.router_weight.dtype = kF8E4M3; }),
            "router_weight: expected dtype float32, float16 or bfloat16, got float8_e4m3fn");
  EXPECT_EQ(layer([](auto& s) { s.selection_bias->dtype = kBF16; }),
            "selection_bias: expected dtype float32, got bfloat16");
  EXPECT_EQ(layer([](auto& s) {
              s.selection_bias = shaped(kF32, {2, 7});
            }),
            "selection_bias: expected shape [B, E] = [2, 8], got [2, 7]");
  EXPECT_EQ(layer([](auto& s) { s.logit_bias->shape = {7}; }),
            "logit_bias: expected shape [E] = [8], got [7]");
}

TEST(ValidateLayer, Options) {
  EXPECT_EQ(layer([](auto& s) { s.experts.identity_experts = 2; }),
            "num_experts: expected 10, the experts in gate_up and the identity_experts, got 8");
  EXPECT_EQ(layer([](auto& s) { s.shared->identity_experts = 2; }),
            "shared.identity_experts: expected 0, got 2");
  EXPECT_EQ(layer([](auto& s) { s.expert_scale = shaped(kF32, {7}); }),
            "expert_scale: expected shape [E] = [8], got [7]");
  EXPECT_EQ(layer([](auto& s) {
              s.expert_table = shaped(kI64, {50, 3});
            }),
            "expert_table: expected shape [V, k] = [50, 2], got [50, 3]");
  EXPECT_THAT(layer([](auto& s) {
                s.expert_table = shaped(kI64, {50, 2});
              }),
              StartsWith("expert_table: expected no selection_bias"));
  EXPECT_EQ(layer([](auto& s) { s.shared_gate = shaped(kF32, {288}); }),
            "shared_gate: expected shape [1, H] = [1, 288], got [288]");
  EXPECT_EQ(layer([](auto& s) {
              s.shared_gate = shaped(kF32, {1, 288});
              s.shared.reset();
            }),
            "shared_gate: expected a shared expert to go with it, got none");
}

TEST(ValidateLayer, SharedExpert) {
  EXPECT_EQ(layer([](auto& s) {
              s.shared = {shaped(kF32, {1, 64, 288}), shaped(kF32, {1, 288, 32})};
            }),
            kAccepted);
  EXPECT_EQ(layer([](auto& s) {
              s.shared = {shaped(kF32, {1, 64, 64}), shaped(kF32, {1, 64, 32})};
            }),
            "shared.gate_up: expected shape [1, 2I, H] = [1, 64, 288], got [1, 64, 64]");
  EXPECT_EQ(layer([](auto& s) { s.shared = fp8_experts(2); }),
            "shared.gate_up: expected shape [1, 2I, H] = [1, 320, 288], got [2, 320, 288]");
  EXPECT_EQ(layer([](auto& s) { s.shared->activation.alpha = kNan; }),
            "shared.alpha: expected a finite number, got nan");
}

std::vector<std::pair<std::string, Tensor*>> tensors_of(LayerSpec& spec) {
  std::vector<std::pair<std::string, Tensor*>> tensors = {{"router_weight", &spec.router_weight},
                                                          {"selection_bias", &*spec.selection_bias},
                                                          {"logit_bias", &*spec.logit_bias}};
  for (ExpertsSpec* part : {&spec.experts, &*spec.shared}) {
    const std::string prefix = part == &spec.experts ? "" : "shared.";
    tensors.insert(tensors.end(), {{prefix + "gate_up", &part->gate_up},
                                   {prefix + "down", &part->down},
                                   {prefix + "gate_up_scale", &*part->gate_up_scale},
                                   {prefix + "down_scale", &*part->down_scale},
                                   {prefix + "gate_up_bias", &*part->gate_up_bias},
                                   {prefix + "down_bias", &*part->down_bias}});
  }
  return tensors;
}

TEST(ValidateLayer, NamesAnyTensorThatIsElsewhereStridedMisalignedOrNull) {
  alignas(4) std::array<std::byte, 4> memory{};
  LayerSpec spec = full_layer();
  for (const auto& [name, tensor] : tensors_of(spec)) tensor->data = memory.data();
  const auto check = [&] {
    validate(spec);
    validate_has_data(spec);
  };
  ASSERT_EQ(refusal(check), kAccepted);

  for (const auto& [name, tensor] : tensors_of(spec)) {
    SCOPED_TRACE(name);
    const Tensor good = *tensor;
    tensor->device = kGpu;
    EXPECT_THAT(refusal(check), AllOf(HasSubstr(name), HasSubstr("cuda:1")));
    *tensor = good;
    tensor->strides[good.rank() - 1] = 2;
    EXPECT_THAT(refusal(check), StartsWith(name + ": expected stride 1"));
    *tensor = good;
    tensor->data = nullptr;
    EXPECT_THAT(refusal(check), StartsWith(name + ": expected data"));
    tensor->data = &memory[1];
    if (size_of(good.dtype) > 1) {
      EXPECT_THAT(refusal(check), AllOf(StartsWith(name + ":"), HasSubstr("aligned")));
    }
    *tensor = good;
  }
}

TEST(ValidateLayer, SharedExpertIsOnTheSameDevice) {
  LayerSpec spec = full_layer();
  for (const auto& [name, tensor] : tensors_of(spec)) {
    if (name.starts_with("shared.")) tensor->device = kGpu;
  }
  EXPECT_EQ(refusal([&] { validate(spec); }),
            "shared.gate_up: expected device cpu, like gate_up, got cuda:1");
}

}  // namespace
}  // namespace moefuse
