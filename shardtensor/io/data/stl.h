#pragma once

#include <array>
#include <string_view>
#include <vector>

namespace shardtensor::internal {

using Vertex = std::array<float, 3>;

/// Returns the corners of the triangles in a binary or text STL file, three for each triangle. It
/// throws unless all are finite.
std::vector<Vertex> parse_stl(std::string_view bytes);

}  // namespace shardtensor::internal
