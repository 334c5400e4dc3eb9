// The router's cases, for every back end's tests and for `python -m moefuse.selftest`.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "moefuse/spec.h"

namespace moefuse::reference {

inline constexpr std::array kScores = {Score::kSoftmax, Score::kSigmoid, Score::kSqrtSoftplus};

struct KnownRoute {
  std::string name;
  Routing routing;
  // Repeated to the length of the row.
  std::vector<double> logits;
  std::vector<double> bias;
  std::vector<std::int64_t> ids;
  // Left empty, they are not checked.
  std::vector<double> weights;
};

struct RandomRoute {
  std::string name;
  Routing routing;
  DType dtype;
  bool has_bias;
};

std::vector<KnownRoute> known_routes();
std::vector<RandomRoute> random_routes();

}  // namespace moefuse::reference
