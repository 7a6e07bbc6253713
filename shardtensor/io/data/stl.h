#pragma once

#include <array>
#include <string_view>
#include <vector>

namespace shardtensor::internal {

using Vertex = std::array<float, 3>;

/// The corners of a binary or text STL file's triangles, three by three. All are finite.
std::vector<Vertex> parse_stl(std::string_view bytes);

}  // namespace shardtensor::internal
