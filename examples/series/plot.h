#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace examples {

struct Curve {
  std::string label;
  /// There is one value for each row of the plot. It is NaN where the curve has a gap.
  std::vector<double> values;
  bool is_dotted = false;
};

/// All panels have curves with the same labels.
struct Panel {
  std::string title;
  std::vector<Curve> curves;
};

/// Writes an SVG file with one panel under another, over the rows from `first_row`.
void save_plot(const std::string& path, const std::vector<Panel>& panels, int64_t first_row);

}  // namespace examples
