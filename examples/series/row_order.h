#pragma once

#include <string>

#include "examples/series/layout.h"

namespace examples {

/// Returns whether the table's dates fall, or if it has none, its numeric columns of times. It
/// throws an error that names `path` if the dates are in no order, or if they rise when read in one
/// way and fall in another.
bool is_newest_first(const TableLayout& layout, const std::string& path);

}  // namespace examples
