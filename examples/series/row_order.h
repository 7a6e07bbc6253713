#pragma once

#include <string>

#include "examples/series/layout.h"

namespace examples {

/// Whether the table's dates, or else the numbers of its clock, fall. Throws, naming `path`, if its
/// dates are in no order, or rise when read in one way and fall in another.
bool is_newest_first(const Layout& layout, const std::string& path);

}  // namespace examples
