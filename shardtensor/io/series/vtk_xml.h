#pragma once

// These functions make the text of VTK's XML files. A step of a series is a *summary* file that
// lists *pieces*, which are files with their arrays appended as raw bytes.

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/io/attribute_value.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// These are the first and last node along x, then along y, and then along z.
using VtkExtent = std::array<int64_t, 6>;

struct VtkArray {
  enum class Role : uint8_t { kPointData, kCellData, kPoints, kVerts };

  std::string name;
  Role role;
  DType dtype;
  int64_t components = 1;
};

/// What the pieces of one step have in common.
struct VtkDataset {
  /// Particles have no extent, and the next two members do not apply to them.
  std::optional<VtkExtent> whole_extent = {};
  std::array<double, 3> origin = {0, 0, 0};
  std::array<double, 3> spacing = {1, 1, 1};
  std::vector<VtkArray> arrays = {};
};

struct VtkPiece {
  std::string file;
  VtkExtent extent = {};
  int64_t points = 0;
  int64_t cells = 0;
};

/// Returns the dtype in which VTK gets real elements of `dtype`.
DType vtk_dtype_for(DType dtype);

/// Escapes a text for use as the value of an XML attribute.
std::string xml_escaped(std::string_view text);

/// These return one element of a piece's field data. A list is flattened, and if it has any text
/// then its numbers become texts too. `values` is on the CPU.
std::string vtk_field_data(const std::string& name, const AttributeValue& value);
std::string vtk_field_data(const std::string& name, const Tensor& values);

/// Returns the start of a piece's file. Each of the arrays follows in turn, as its size in 8 bytes
/// and then its elements, and the file ends with `kVtkPieceEnd`.
std::string vtk_piece_start(const VtkDataset& dataset, const VtkPiece& piece,
                            const std::string& field_data);
inline constexpr std::string_view kVtkPieceEnd = "\n</AppendedData>\n</VTKFile>\n";

std::string vtk_summary(const VtkDataset& dataset, const std::vector<VtkPiece>& pieces);

}  // namespace shardtensor::internal
