#include "reference/compare.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/fail.h"

namespace moefuse::reference {
namespace {

constexpr double kKeyMargin = 1e-4;
constexpr double kTokenBound = 1e-2;
constexpr double kQuantisedTokenBound = 6e-2;
constexpr double kQuantisedBatchBound = 1e-2;
constexpr double kExcessOverQuantised = 1.1;
constexpr std::int64_t kSmallestBatch = 64;

double relative_norm(double squared_error, double squared_norm) {
  if (squared_error == 0) return 0;
  const double ratio = std::sqrt(squared_error / squared_norm);
  return std::isnan(ratio) ? std::numeric_limits<double>::infinity() : ratio;
}

using Chosen = std::span<const std::int64_t>;

bool contains(Chosen ids, std::int64_t id) {
  return std::find(ids.begin(), ids.end(), id) != ids.end();
}

// The groups with an expert that should have come before one of `ids`.
std::vector<bool> groups_passed_over(const Keys& keys, Chosen ids) {
  std::vector<bool> passed_over(keys.groups.size());
  for (std::int64_t expert = 0; expert < std::ssize(keys.experts); ++expert) {
    for (const std::int64_t id : ids) {
      if (id == expert) break;
      if (is_ahead(keys.experts[expert], keys.experts[id], kKeyMargin)) {
        passed_over[keys.group_of(expert)] = true;
      }
    }
  }
  return passed_over;
}

// Whether some nearly best set of groups has `ids` as its nearly best experts. It must hold the
// groups of `ids` and none that was passed over, and no such set beats that with the best others.
bool is_nearly_best(const Keys& keys, Chosen ids, int top_groups) {
  const std::vector<bool> passed_over = groups_passed_over(keys, ids);
  const std::vector<std::int64_t> order = best_first(keys.groups);
  std::vector<bool> kept(keys.groups.size());
  for (const std::int64_t id : ids) kept[keys.group_of(id)] = true;
  std::int64_t places = top_groups - std::count(kept.begin(), kept.end(), true);
  for (const std::int64_t group : order) {
    if (kept[group] && passed_over[group]) return false;
    if (places > 0 && !kept[group] && !passed_over[group]) {
      kept[group] = true;
      --places;
    }
  }
  if (places != 0) return false;

  const auto is_kept = [&](std::int64_t group) { return kept[group]; };
  const auto best_dropped = std::find_if_not(order.begin(), order.end(), is_kept);
  const auto worst_kept = std::find_if(order.rbegin(), order.rend(), is_kept);
  return best_dropped == order.end() ||
         !is_ahead(keys.groups[*best_dropped], keys.groups[*worst_kept], kKeyMargin);
}

bool are_distinct_experts(Chosen ids, int num_experts) {
  for (std::size_t slot = 0; slot < ids.size(); ++slot) {
    if (ids[slot] < 0 || ids[slot] >= num_experts || contains(ids.first(slot), ids[slot])) {
      return false;
    }
  }
  return true;
}

}  // namespace

Error relative_error(const Values& result, const Values& expected) {
  if (result.rows != expected.rows || result.columns != expected.columns) {
    fail("result: expected [{}, {}], got [{}, {}]", expected.rows, expected.columns, result.rows,
         result.columns);
  }
  Error error;
  double batch_error = 0;
  double batch_norm = 0;
  for (std::int64_t token = 0; token < result.rows; ++token) {
    double token_error = 0;
    double token_norm = 0;
    for (std::int64_t i = 0; i < result.columns; ++i) {
      const double difference = result(token, i) - expected(token, i);
      token_error += difference * difference;
      token_norm += expected(token, i) * expected(token, i);
    }
    error.worst_token = std::max(error.worst_token, relative_norm(token_error, token_norm));
    batch_error += token_error;
    batch_norm += token_norm;
  }
  error.batch = relative_norm(batch_error, batch_norm);
  return error;
}

std::optional<std::string> check_choice(const Values& logits, const Routing& routing,
                                        const std::optional<Tensor>& selection_bias,
                                        const Ids& ids) {
  if (ids.rows != logits.rows || ids.columns != routing.top_k) {
    fail("ids: expected [{}, {}], got [{}, {}]", logits.rows, routing.top_k, ids.rows, ids.columns);
  }
  for (std::int64_t token = 0; token < ids.rows; ++token) {
    const Chosen chosen = ids.row(token);
    if (!are_distinct_experts(chosen, routing.num_experts)) {
      return fmt::format("token {}: expected distinct experts from 0 to {}, got [{}]", token,
                         routing.num_experts - 1, fmt::join(chosen, ", "));
    }
    const Keys keys = keys_of(logits.row(token), routing, selection_bias);
    if (!is_nearly_best(keys, chosen, routing.top_groups)) {
      const Ids best = choose(logits, routing, selection_bias);
      return fmt::format("token {}: expected experts [{}] or keys within {} of theirs, got [{}]",
                         token, fmt::join(best.row(token), ", "), kKeyMargin,
                         fmt::join(chosen, ", "));
    }
  }
  return std::nullopt;
}

Verdict judge(const Values& result, const Values& exact, const std::optional<Values>& quantised) {
  Verdict verdict{relative_error(result, exact), std::nullopt, std::nullopt};
  const auto require = [&](std::string_view what, double error, double bound) {
    if (error > bound && !verdict.failure) {
      verdict.failure = fmt::format("{} is {:.3g}, above the bound of {:.3g}", what, error, bound);
    }
  };
  if (!quantised) {
    require("the worst token's error", verdict.against_exact.worst_token, kTokenBound);
    return verdict;
  }
  const Error error = relative_error(result, *quantised);
  verdict.against_quantised = error;
  require("the worst token's error against the quantising reference", error.worst_token,
          kQuantisedTokenBound);
  if (result.rows >= kSmallestBatch) {
    require("the batch's error against the quantising reference", error.batch,
            kQuantisedBatchBound);
    require("the batch's error against exact values", verdict.against_exact.batch,
            kExcessOverQuantised * relative_error(*quantised, exact).batch);
  }
  return verdict;
}

}  // namespace moefuse::reference
