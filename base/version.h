#pragma once

#include <string>

namespace shardtensor {

/// Returns the release of the library that the program is running with, as in "0.1.0".
std::string version();

}  // namespace shardtensor
