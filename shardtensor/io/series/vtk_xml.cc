#include "shardtensor/io/series/vtk_xml.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>

#include <algorithm>

namespace shardtensor::internal {
namespace {

// VTK's names are NumPy's with capitals, as in "Float32" and "UInt8".
std::string vtk_type_name(DType dtype) {
  std::string name = to_string(dtype);
  if (name[0] == 'u') name[1] = 'I';
  name[0] = absl::ascii_toupper(name[0]);
  return name;
}

std::string vtk_file_start(const std::string& type) {
  return absl::StrFormat(
      "<?xml version=\"1.0\"?>\n"
      "<VTKFile type=\"%s\" version=\"1.0\" byte_order=\"LittleEndian\" header_type=\"UInt64\">\n",
      type);
}

std::string vtk_geometry(const VtkDataset& dataset, const VtkExtent& extent) {
  const auto exact = [](std::string* text, double x) { absl::StrAppendFormat(text, "%.17g", x); };
  return absl::StrFormat(R"( WholeExtent="%s" Origin="%s" Spacing="%s")",
                         absl::StrJoin(extent, " "), absl::StrJoin(dataset.origin, " ", exact),
                         absl::StrJoin(dataset.spacing, " ", exact));
}

// Lists the arrays by their roles. `prefix` is "P" in a summary, and `endings` has further XML
// attributes for each array.
std::string vtk_array_sections(const VtkDataset& dataset, const char* prefix,
                               const std::vector<std::string>& endings) {
  using enum VtkArray::Role;
  std::string text;
  for (const auto& [role, tag] :
       {std::pair(kPointData, "PointData"), std::pair(kCellData, "CellData"),
        std::pair(kPoints, "Points"), std::pair(kVerts, "Verts")}) {
    std::string elements;
    // ParaView starts with these two when it colours the data, or draws arrows.
    std::string scalars;
    std::string vectors;
    for (size_t index = 0; index < dataset.arrays.size(); ++index) {
      const VtkArray& array = dataset.arrays[index];
      if (array.role != role) continue;
      const std::string name = xml_escaped(array.name);
      absl::StrAppendFormat(
          &elements, "<%sDataArray type=\"%s\" Name=\"%s\" NumberOfComponents=\"%d\"%s/>\n", prefix,
          vtk_type_name(array.dtype), name, array.components, endings[index]);
      if (role == kPoints || role == kVerts) continue;
      if (array.components == 1 && scalars.empty()) scalars = " Scalars=\"" + name + "\"";
      if (array.components == 3 && vectors.empty()) vectors = " Vectors=\"" + name + "\"";
    }
    if (elements.empty() || (role == kVerts && *prefix != '\0')) continue;
    absl::StrAppendFormat(&text, "<%s%s%s%s>\n%s</%s%s>\n", prefix, tag, scalars, vectors, elements,
                          prefix, tag);
  }
  return text;
}

std::string vtk_inline_array(const std::string& name, const std::string& type, int64_t count,
                             const std::string& bytes) {
  const uint64_t size = bytes.size();
  const char* tag = type == "String" ? "Array" : "DataArray";
  return absl::StrFormat(
      "<%s type=\"%s\" Name=\"%s\" NumberOfTuples=\"%d\" format=\"binary\">%s</%s>\n", tag, type,
      xml_escaped(name), count,
      absl::Base64Escape(std::string(reinterpret_cast<const char*>(&size), sizeof size) + bytes),
      tag);
}

void collect_attribute_leaves(const AttributeValue& value,
                              std::vector<const AttributeValue*>& leaves) {
  if (value.kind() != AttributeValue::Kind::kList) leaves.push_back(&value);
  for (const AttributeValue& item : value.items()) collect_attribute_leaves(item, leaves);
}

}  // namespace

DType vtk_dtype_for(DType dtype) {
  if (dtype == DType::kBool) return DType::kUInt8;
  return is_half(dtype) ? DType::kFloat32 : dtype;
}

std::string xml_escaped(std::string_view text) {
  return absl::StrReplaceAll({text.data(), text.size()},
                             {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}});
}

std::string vtk_field_data(const std::string& name, const AttributeValue& value) {
  std::vector<const AttributeValue*> leaves;
  collect_attribute_leaves(value, leaves);
  const auto is_text = [](const AttributeValue* leaf) {
    return leaf->kind() == AttributeValue::Kind::kText;
  };
  std::string bytes;
  if (std::ranges::any_of(leaves, is_text)) {
    // A zero byte ends each text, so none can be within one.
    for (const AttributeValue* leaf : leaves) {
      bytes += is_text(leaf) ? std::string(leaf->text().c_str()) : to_string(leaf->number());
      bytes += '\0';
    }
    return vtk_inline_array(name, "String", std::ssize(leaves), bytes);
  }
  DType dtype = leaves.empty() ? DType::kFloat64 : vtk_dtype_for(leaves[0]->number().dtype());
  for (const AttributeValue* leaf : leaves) {
    if (vtk_dtype_for(leaf->number().dtype()) != dtype) dtype = DType::kFloat64;
  }
  for (const AttributeValue* leaf : leaves) {
    bytes.append(reinterpret_cast<const char*>(leaf->number().to(dtype, "").data()),
                 item_size(dtype));
  }
  return vtk_inline_array(name, vtk_type_name(dtype), std::ssize(leaves), bytes);
}

std::string vtk_field_data(const std::string& name, const Tensor& values) {
  const Tensor stored = values.astype(vtk_dtype_for(values.dtype()));
  return vtk_inline_array(name, vtk_type_name(stored.dtype()), stored.numel(),
                          std::string(static_cast<const char*>(stored.raw_data()),
                                      stored.numel() * item_size(stored.dtype())));
}

std::string vtk_piece_start(const VtkDataset& dataset, const VtkPiece& piece,
                            const std::string& field_data) {
  std::vector<std::string> endings;
  int64_t offset = 0;
  for (const VtkArray& array : dataset.arrays) {
    endings.push_back(absl::StrFormat(R"( format="appended" offset="%d")", offset));
    const int64_t tuples = array.role == VtkArray::Role::kCellData ? piece.cells : piece.points;
    offset += int64_t{sizeof(uint64_t)} + tuples * array.components * item_size(array.dtype);
  }
  const char* type = dataset.whole_extent ? "ImageData" : "PolyData";
  const std::string size = dataset.whole_extent
                               ? absl::StrFormat(R"(Extent="%s")", absl::StrJoin(piece.extent, " "))
                               : absl::StrFormat(R"(NumberOfPoints="%d" NumberOfVerts="%d")",
                                                 piece.points, piece.points);
  return absl::StrFormat(
      "%s<%s%s>\n%s<Piece %s>\n%s</Piece>\n</%s>\n<AppendedData encoding=\"raw\">\n_",
      vtk_file_start(type), type, dataset.whole_extent ? vtk_geometry(dataset, piece.extent) : "",
      field_data.empty() ? "" : "<FieldData>\n" + field_data + "</FieldData>\n", size,
      vtk_array_sections(dataset, "", endings), type);
}

std::string vtk_summary(const VtkDataset& dataset, const std::vector<VtkPiece>& pieces) {
  const char* type = dataset.whole_extent ? "PImageData" : "PPolyData";
  std::string text = absl::StrFormat(
      "%s<%s%s GhostLevel=\"0\">\n%s", vtk_file_start(type), type,
      dataset.whole_extent ? vtk_geometry(dataset, *dataset.whole_extent) : "",
      vtk_array_sections(dataset, "P", std::vector<std::string>(dataset.arrays.size())));
  for (const VtkPiece& piece : pieces) {
    absl::StrAppendFormat(
        &text, "<Piece%s Source=\"%s\"/>\n",
        dataset.whole_extent ? " Extent=\"" + absl::StrJoin(piece.extent, " ") + "\"" : "",
        xml_escaped(piece.file));
  }
  return text + "</" + type + ">\n</VTKFile>\n";
}

}  // namespace shardtensor::internal
