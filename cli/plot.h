// The picture that `bench --plot` draws.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace moefuse::cli {

struct PlotPoint {
  std::int64_t tokens = 0;
  double seconds = 0;
  std::optional<double> floor_seconds = {};
};

// An SVG document, with both axes logarithmic. There is at least one point.
std::string plot_times(const std::string& title, const std::string& subtitle,
                       std::vector<PlotPoint> points);

}  // namespace moefuse::cli
