#include "examples/series/plot.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "examples/series/files.h"
#include "examples/series/text.h"

namespace examples {
namespace {

constexpr double kLeft = 80;
constexpr double kWidth = 800;
constexpr double kHeight = 110;
constexpr double kGap = 34;
constexpr std::array kColors = {"#555555", "#d95f02", "#1b6ec2"};

std::string label(double x, double y, const std::string& text, const char* anchor = "start",
                  const char* color = "black") {
  std::string shown = valid_utf8(text);
  // XML has no way to write most control characters.
  std::ranges::replace_if(shown, absl::ascii_iscntrl, ' ');
  absl::StrReplaceAll(
      {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\ufffe", " "}, {"\uffff", " "}}, &shown);
  return absl::StrFormat("<text x='%g' y='%g' text-anchor='%s' fill='%s'>%s</text>\n", x, y, anchor,
                         color, shown);
}

std::string drawn(const Panel& panel, double top) {
  double low = NAN;
  double high = NAN;
  for (const Curve& curve : panel.curves) {
    for (const double value : curve.values) {
      low = std::fmin(low, value);
      high = std::fmax(high, value);
    }
  }
  std::string svg =
      absl::StrFormat("<rect x='%g' y='%g' width='%g' height='%g' fill='none' stroke='#cccccc'/>\n",
                      kLeft, top, kWidth, kHeight);
  svg += label(kLeft, top - 6, panel.title);
  svg += label(kLeft - 6, top + 10, absl::StrFormat("%.4g", high), "end");
  svg += label(kLeft - 6, top + kHeight, absl::StrFormat("%.4g", low), "end");
  for (size_t index = 0; index < panel.curves.size(); ++index) {
    const auto& [name, values, is_dotted] = panel.curves[index];
    const double step = kWidth / std::max(static_cast<double>(values.size()) - 1, 1.0);
    std::string path;
    for (size_t row = 0; row < values.size(); ++row) {
      if (!std::isfinite(values[row])) continue;
      const bool starts = is_dotted || row == 0 || !std::isfinite(values[row - 1]);
      const double share = high > low ? (values[row] - low) / (high - low) : 0.5;
      path += starts ? 'M' : 'L';
      absl::StrAppendFormat(&path, "%.1f %.1f%s", kLeft + step * static_cast<double>(row),
                            top + kHeight * (0.96 - 0.92 * share), starts ? "h0" : "");
    }
    absl::StrAppendFormat(
        &svg, "<path d='%s' fill='none' stroke='%s' stroke-width='%g' stroke-linecap='round'/>\n",
        path, kColors[index % kColors.size()], is_dotted ? 5 : 1.3);
  }
  return svg;
}

}  // namespace

void save_plot(const std::string& path, const std::vector<Panel>& panels, int64_t first_row) {
  const double bottom = 14 + static_cast<double>(panels.size()) * (kHeight + kGap);
  std::string svg = absl::StrFormat(
      "<svg xmlns='http://www.w3.org/2000/svg' width='%g' height='%g' font-family='sans-serif' "
      "font-size='12'>\n"
      "<rect width='100%%' height='100%%' fill='white'/>\n",
      kLeft + kWidth + 20, bottom + kGap);
  const std::vector<Curve>& curves = panels[0].curves;
  for (size_t index = 0; index < curves.size(); ++index)
    svg += label(kLeft + 120 * static_cast<double>(index), 18, curves[index].label, "start",
                 kColors[index % kColors.size()]);
  for (size_t index = 0; index < panels.size(); ++index)
    svg += drawn(panels[index], 14 + kGap + static_cast<double>(index) * (kHeight + kGap));
  svg += label(kLeft, bottom + 16, absl::StrFormat("row %d", first_row));
  svg += label(kLeft + kWidth, bottom + 16,
               std::to_string(first_row + std::ssize(curves[0].values) - 1), "end");
  svg += "</svg>\n";
  write_file("--plot", path, svg);
}

}  // namespace examples
