#include "reference/route_cases.h"

#include <fmt/core.h>

#include <cmath>

#include "reference/numbers.h"

namespace moefuse::reference {

std::vector<KnownRoute> known_routes() {
  const Routing softmax{.num_experts = 4, .top_k = 2};
  const Routing sigmoid{.num_experts = 4, .top_k = 2, .score = Score::kSigmoid};
  const auto with = [](Routing routing, auto member, auto value) {
    routing.*member = value;
    return routing;
  };
  const Routing grouped = with(sigmoid, &Routing::num_groups, 2);
  const Routing normalised = with(sigmoid, &Routing::normalize, true);
  const Routing all_four = with(sigmoid, &Routing::top_k, 4);
  const std::vector<double> split_bias = {0.4, -0.4, 0.2, 0.2};
  const double ln2 = std::log(2.0);

  std::vector<KnownRoute> table = {
      {"LowerIdWinsATie",
       {.num_experts = 384, .top_k = 6},
       {1.5},
       {},
       {0, 1, 2, 3, 4, 5},
       std::vector(6, 1.0 / 384)},
      {"SignedZerosTie", sigmoid, {-0.0, 0.0}, {}, {0, 1}, {0.5, 0.5}},
      {"NanRanksBelowMinusInfinity",
       all_four,
       {kNan, -kInfinity, -1, kInfinity},
       {},
       {3, 2, 1, 0},
       {}},
      {"SaturatedScoresRankByLogit", sigmoid, {30, 40, 60, 50}, {}, {2, 3}, {1, 1}},
      {"MaskedExpertIsNotAScoreOfZero", grouped, {0}, {-1, -1.25, -2, -2}, {0, 1}, {0.5, 0.5}},
      {"MaskedExpertRanksBelowNan", grouped, {kNan, kNan, 0, kNan}, {0}, {0, 1}, {}},
      {"GroupsRankBySumOfTwo", grouped, {0}, split_bias, {2, 3}, {0.5, 0.5}},
      {"GroupsRankByMaximum",
       with(grouped, &Routing::group_top, 1),
       {0},
       split_bias,
       {0, 1},
       {0.5, 0.5}},
      {"LowerGroupWinsATie", grouped, {0}, {0}, {0, 1}, {0.5, 0.5}},
      {"BiasStaysFp32",
       with(sigmoid, &Routing::top_k, 1),
       {0},
       {7.000, 7.004, 7.008, 7.012},
       {3},
       {0.5}},
      {"UnderflowedScoresNormaliseToZero", normalised, {-200}, {}, {0, 1}, {0, 0}},
      {"SoftplusKeepsItsTail",
       with(all_four, &Routing::score, Score::kSqrtSoftplus),
       {-20, -12, -11.8886719, 100},
       {},
       {3, 2, 1, 0},
       {10, 2.620638e-3, 2.478748e-3, 4.539993e-5}},
      {"SoftmaxIsOverAllExperts", softmax, {2 * ln2, ln2, 0, 0}, {}, {0, 1}, {0.5, 0.25}},
      {"SoftmaxOfLargeLogits", softmax, {1000, -1000, 1000, -kInfinity}, {}, {0, 2}, {0.5, 0.5}},
      {"NormMinBoundsTheDenominator",
       with(normalised, &Routing::norm_min, 4.0F),
       {0},
       {},
       {0, 1},
       {0.125, 0.125}},
      {"NormEpsIsAddedAfterTheBound",
       with(with(normalised, &Routing::norm_min, 4.0F), &Routing::norm_eps, 1.0F),
       {0},
       {},
       {0, 1},
       {0.1, 0.1}},
      {"ScaleFollowsTheNorm",
       with(normalised, &Routing::scale, 2.5F),
       {0},
       {},
       {0, 1},
       {1.25, 1.25}},
  };
  for (const int experts : {3, 60, 288, 384, 896}) {
    std::vector<double> logits(experts);
    logits.back() = 1;
    const double sum = experts - 1 + std::exp(1.0);
    table.push_back({fmt::format("BestOf{}IsLast", experts),
                     with(softmax, &Routing::num_experts, experts),
                     logits,
                     {},
                     {experts - 1, 0},
                     {std::exp(1.0) / sum, 1 / sum}});
  }
  // Each small term is under half of the last bit of 1, and together they are 4e-5 of it.
  std::vector<double> peaked(kMaxExperts, -17);
  peaked[0] = 0;
  const double sum = 1 + (kMaxExperts - 1) * std::exp(-17.0);
  table.push_back({"SoftmaxSumKeepsSmallTerms",
                   with(softmax, &Routing::num_experts, kMaxExperts),
                   peaked,
                   {},
                   {0, 1},
                   {1 / sum, std::exp(-17.0) / sum}});
  return table;
}

std::vector<RandomRoute> random_routes() {
  const std::vector<RandomRoute> shapes = {
      {"1of1", {.num_experts = 1, .top_k = 1, .normalize = true}, DType::kF32, false},
      {"7of7", {.num_experts = 7, .top_k = 7, .scale = 1.5F}, DType::kF16, true},
      {"5of33",
       {.num_experts = 33, .top_k = 5, .normalize = true, .norm_min = 0.9F},
       DType::kBF16,
       false},
      {"4of63Grouped",
       {.num_experts = 63, .top_k = 4, .num_groups = 9, .top_groups = 2, .group_top = 1},
       DType::kF32,
       false},
      {"8of256Grouped",
       {.num_experts = 256,
        .top_k = 8,
        .normalize = true,
        .norm_eps = 1e-20F,
        .scale = 2.5F,
        .num_groups = 8,
        .top_groups = 4},
       DType::kF32,
       true},
      {"9of1023InSmallGroups",
       {.num_experts = 1023, .top_k = 9, .num_groups = 341, .top_groups = 40, .group_top = 3},
       DType::kF16,
       true},
      {"17of999InLargeGroups",
       {.num_experts = 999, .top_k = 17, .num_groups = 3, .top_groups = 1, .group_top = 5},
       DType::kBF16,
       true},
      {"32of1024", {.num_experts = 1024, .top_k = 32, .normalize = true}, DType::kF32, true},
  };
  std::vector<RandomRoute> table;
  for (const Score score : kScores) {
    for (RandomRoute route : shapes) {
      route.name = to_string(score) + "_" + route.name;
      route.routing.score = score;
      table.push_back(route);
    }
  }
  return table;
}

}  // namespace moefuse::reference
