#include "cli/plot.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <nlohmann/json.hpp>

namespace moefuse::cli {
namespace {

// In pixels, from the top left corner.
constexpr double kPlotWidth = 720;
constexpr double kPlotHeight = 440;
constexpr double kLeft = 72;
constexpr double kRight = kPlotWidth - 24;
constexpr double kTop = 96;
constexpr double kBottom = kPlotHeight - 52;
// Between the frame and the outermost points.
constexpr double kInset = 32;

constexpr const char* kTimeStyle = R"(stroke="#0969da" stroke-width="2")";
constexpr const char* kFloorStyle = R"(stroke="#6e7781" stroke-width="2" stroke-dasharray="6 4")";

struct LogAxis {
  double least;
  double most;
  double first_pixel;
  double last_pixel;

  double operator()(double value) const {
    const double share = most > least ? std::log(value / least) / std::log(most / least) : 0.5;
    return std::lerp(first_pixel, last_pixel, share);
  }
};

// A folder's name may hold any bytes, and XML takes only UTF-8 without control characters.
std::string as_xml(const std::string& text) {
  using nlohmann::json;
  const json valid = json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace));
  std::string result;
  for (const unsigned char c : valid.get<std::string>()) {
    if (c == '<' || c == '>' || c == '&') {
      result += fmt::format("&#{};", static_cast<int>(c));
    } else {
      result += std::iscntrl(c) != 0 ? ' ' : static_cast<char>(c);
    }
  }
  return result;
}

std::string draw_text(double x, double y, const char* anchor, const std::string& text) {
  return fmt::format("<text x=\"{:.1f}\" y=\"{:.1f}\" text-anchor=\"{}\">{}</text>\n", x, y, anchor,
                     as_xml(text));
}

std::string draw_line(double x, double y, double to_x, double to_y,
                      const char* style = R"(stroke="#e4e8ec")") {
  return fmt::format("<path d=\"M{:.1f} {:.1f}L{:.1f} {:.1f}\" {}/>\n", x, y, to_x, to_y, style);
}

std::string with_unit(double seconds) {
  if (seconds < 0.9995e-3) return fmt::format("{:.3g} µs", seconds * 1e6);
  if (seconds < 0.9995) return fmt::format("{:.3g} ms", seconds * 1e3);
  return fmt::format("{:.3g} s", seconds);
}

LogAxis time_axis(const std::vector<PlotPoint>& points) {
  std::vector<double> times;
  for (const PlotPoint& point : points) {
    times.insert(times.end(), {point.seconds, point.floor_seconds.value_or(point.seconds)});
  }
  // So wide that it always holds two of the grid's lines.
  constexpr double kMargin = 2.25;
  const auto [least, most] = std::ranges::minmax(times);
  return {least / kMargin, most * kMargin, kBottom, kTop};
}

std::string draw_grid(const std::vector<PlotPoint>& points, const LogAxis& x, const LogAxis& y) {
  std::string svg = draw_text((kLeft + kRight) / 2, kBottom + 40, "middle", "tokens");
  for (int power = -9; power <= 5; ++power) {
    for (const double step : {1, 2, 5}) {
      const double time = step * std::pow(10, power);
      if (time < y.least || time > y.most) continue;
      svg += draw_line(kLeft, y(time), kRight, y(time));
      svg += draw_text(kLeft - 8, y(time) + 4, "end", with_unit(time));
    }
  }
  // Sizes that lie close together share the first one's labels.
  constexpr double kLabelWidth = 40;
  double free_from = 0;
  for (const PlotPoint& point : points) {
    const double at = x(static_cast<double>(point.tokens));
    if (at < free_from) continue;
    free_from = at + kLabelWidth;
    svg += draw_line(at, kTop, at, kBottom);
    svg += draw_text(at, kBottom + 18, "middle", std::to_string(point.tokens));
    if (!point.floor_seconds) continue;
    svg += draw_text(at, y(std::max(point.seconds, *point.floor_seconds)) - 12, "middle",
                     fmt::format("{:.0f}%", 100 * *point.floor_seconds / point.seconds));
  }
  return svg;
}

template <typename Seconds>
std::string draw_curve(const char* name, const char* style, const std::vector<PlotPoint>& points,
                       const LogAxis& x, const LogAxis& y, const Seconds& seconds_at) {
  std::string corners;
  std::string dots;
  for (const PlotPoint& point : points) {
    const double across = x(static_cast<double>(point.tokens));
    const double down = y(seconds_at(point));
    corners += fmt::format("{:.1f},{:.1f} ", across, down);
    dots += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3.5" stroke-dasharray="none">)"
                        "<title>{}</title></circle>\n",
                        across, down, with_unit(seconds_at(point)));
  }
  return fmt::format(R"(<g id="{}" fill="white" {}><polyline fill="none" points="{}"/>{}</g>)",
                     name, style, corners, dots);
}

std::string draw_key(double x, const char* style, const std::string& meaning) {
  constexpr double kRow = kTop - 18;
  return draw_line(x, kRow, x + 26, kRow, style) + draw_text(x + 32, kRow + 4, "start", meaning);
}

}  // namespace

std::string plot_times(const std::string& title, const std::string& subtitle,
                       std::vector<PlotPoint> points) {
  std::ranges::stable_sort(points, {}, &PlotPoint::tokens);
  const LogAxis x = {static_cast<double>(points.front().tokens),
                     static_cast<double>(points.back().tokens), kLeft + kInset, kRight - kInset};
  const LogAxis y = time_axis(points);

  std::string svg = fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
      R"(font-family="sans-serif" font-size="12" fill="#1f2328">)"
      R"(<rect width="{0}" height="{1}" fill="white"/><g font-size="14" font-weight="bold">{2}</g>)",
      kPlotWidth, kPlotHeight, draw_text(16, 28, "start", title));
  svg += draw_text(16, 48, "start", subtitle) + draw_grid(points, x, y);
  svg += draw_key(kLeft, kTimeStyle, "time of one call");
  if (points.front().floor_seconds) {
    svg += draw_key(kLeft + 160, kFloorStyle, "the hardware's floor (labels: floor / time)");
    svg += draw_curve("floor", kFloorStyle, points, x, y,
                      [](const PlotPoint& point) { return *point.floor_seconds; });
  } else {
    svg += draw_text(kRight, kTop - 14, "end", "The floor of this card is unknown.");
  }
  svg += draw_curve("time", kTimeStyle, points, x, y,
                    [](const PlotPoint& point) { return point.seconds; });
  return svg + "</svg>\n";
}

}  // namespace moefuse::cli
