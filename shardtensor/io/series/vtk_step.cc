#include "shardtensor/io/series/vtk_step.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <filesystem>
#include <numeric>

#include "shardtensor/core/tensor_state.h"
#include "shardtensor/io/chunk_gathering.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/series/piece_gathering.h"
#include "shardtensor/io/series/series_grid.h"
#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor::internal {
namespace {

// A piece's file, which the tasks of one step write from its start to its end.
class VtkPieceFile {
 public:
  void create(const Folder& folder, const std::string& key, const std::string& start) {
    folder.write(key, start);
    file_ = folder.open_to_write(key);
    size_ = std::ssize(start);
  }

  void add_array(const Tensor& values) {
    const uint64_t bytes = values.numel() * item_size(values.dtype());
    add(std::as_bytes(std::span(&bytes, 1)));
    if (bytes > 0) add({static_cast<const std::byte*>(values.raw_data()), bytes});
  }

  void finish() {
    add(std::as_bytes(std::span(kVtkPieceEnd)));
    sync_or_fail(file_);
  }

 private:
  void add(std::span<const std::byte> bytes) {
    write_or_fail(file_, size_, bytes);
    size_ += std::ssize(bytes);
  }

  FileDescriptor file_;
  int64_t size_ = 0;
};

Tensor consecutive_vertex_numbers(int64_t first, int64_t count, DType dtype) {
  const Tensor numbers = Tensor::empty({count}, dtype);
  if (dtype == DType::kInt32) {
    std::iota(numbers.elements<int32_t>(), numbers.elements<int32_t>() + count,
              static_cast<int32_t>(first));
  } else {
    std::iota(numbers.elements<int64_t>(), numbers.elements<int64_t>() + count, first);
  }
  return numbers;
}

}  // namespace

VtkStep::VtkStep(const SeriesTarget& target, const std::vector<NamedArray>& fields)
    : target_(target) {
  // A single number is not placed anywhere, and becomes field data.
  std::vector<NamedArray> placed;
  for (const NamedArray& field : fields) {
    if (is_complex(field.values.dtype())) {
      fail_argument("cannot have %s, since VTK has no complex numbers; append its two parts",
                    in_quotes(field.name));
    }
    if (field.values.ndim() > 0) placed.push_back(field);
  }
  has_particles() ? plan_particles(placed) : plan_grid(placed);

  // The pieces follow the field that has the most shards, so that none of those is gathered.
  int64_t most = -1;
  for (const NamedArray& field : placed) {
    std::vector<std::optional<Box>> pieces = pieces_following(field);
    const int64_t count = std::ranges::count_if(pieces, &std::optional<Box>::has_value);
    if (count <= most) continue;
    most = count;
    pieces_ = std::move(pieces);
  }
  if (most == 0) pieces_[0] = whole(nodes_);
}

void VtkStep::plan_grid(const std::vector<NamedArray>& fields) {
  const SeriesOptions& options = target_.options;
  const SeriesGrid grid = grid_of_fields(options, grid_ndim(options, fields), fields);
  nodes_ = grid.nodes;
  if (nodes_.size() > 3) {
    fail_argument(
        "cannot have a grid of %d dimensions; name up to 3 dimensions, and any others are "
        "components",
        nodes_.size());
  }
  if (std::ranges::max(nodes_) > INT32_MAX)
    fail_argument("cannot have %s nodes; VTK allows under 2^31 along each side", to_string(nodes_));
  const std::vector<std::string> in_order = {"x", "y", "z"};
  const bool has_named_axes =
      std::is_permutation(options.dimensions.begin(), options.dimensions.end(), in_order.begin(),
                          in_order.begin() + nodes_.size());
  for (int dim = 0; dim < nodes_.size(); ++dim) {
    axes_.push_back(has_named_axes ? options.dimensions[dim][0] - 'x' : dim);
    dataset_.origin[axes_[dim]] = grid.origin[dim];
    dataset_.spacing[axes_[dim]] = grid.spacing[dim];
  }
  dataset_.whole_extent = extent_of(whole(nodes_));
  for (const NamedArray& field : fields) plan_array(field, nodes_.size());
}

void VtkStep::plan_particles(const std::vector<NamedArray>& fields) {
  const std::string& name = target_.options.positions;
  const auto positions = std::ranges::find(fields, name, &NamedArray::name);
  const Shape shape = positions != fields.end() ? positions->values.shape() : Shape();
  if (shape.size() != 2 || shape[1] < 1 || shape[1] > 3) {
    fail_argument("cannot have the positions %s of shape %s; give [count, 1 to 3]", in_quotes(name),
                  to_string(shape));
  }
  nodes_ = {shape[0]};
  axes_ = {0};
  for (const NamedArray& field : fields) {
    if (field.values.shape()[0] != shape[0]) {
      fail_argument("cannot have %s of shape %s for %d particles; give a row for each",
                    in_quotes(field.name), to_string(field.values.shape()), shape[0]);
    }
    plan_array(field, shape[1]);
  }
  // ParaView draws a point only if a cell has it, so each is a vertex too.
  const DType numbers = shape[0] < INT32_MAX ? DType::kInt32 : DType::kInt64;
  dataset_.arrays.push_back({"connectivity", VtkArray::Role::kVerts, numbers});
  dataset_.arrays.push_back({"offsets", VtkArray::Role::kVerts, numbers});
}

void VtkStep::plan_array(const NamedArray& field, int64_t coordinates) {
  const Shape& shape = field.values.shape();
  VtkArray array = {field.name, VtkArray::Role::kPointData, vtk_dtype_for(field.values.dtype())};
  for (int dim = ndim(); dim < shape.size(); ++dim) array.components *= shape[dim];
  if (array.components == 0 || (!has_particles() && shape.numel() == 0)) {
    fail_argument(
        "cannot have %s of shape %s, since VTK has no empty grids or values; leave it out",
        in_quotes(field.name), to_string(shape));
  }
  if (is_cell_field(target_.options, field.name)) array.role = VtkArray::Role::kCellData;
  // VTK's points and vectors always have three components.
  if (shape.size() == ndim() + 1 && coordinates == 2 && array.components == 2) array.components = 3;
  if (field.name == target_.options.positions) {
    array.role = VtkArray::Role::kPoints;
    array.components = 3;
    if (!is_inexact(array.dtype)) array.dtype = DType::kFloat64;
  }
  dataset_.arrays.push_back(array);
}

std::vector<std::optional<Box>> VtkStep::pieces_following(const NamedArray& field) const {
  const ShardSpec& spec = field.values.spec();
  const Box places = whole(spec.mesh().shape());
  std::vector<std::optional<Box>> pieces;
  for (const int rank : spec.mesh().ranks()) {
    // Several ranks may hold the same part of the field. Only the first of them gets a piece.
    const Shape place = unravel_index(places, std::ssize(pieces));
    bool writes = true;
    for (int axis = 0; axis < place.size(); ++axis) {
      const Placement& placement = spec.placements()[axis];
      writes &= place[axis] == 0 || (placement.is_shard() && placement.dim() < ndim());
    }
    const Box shard = spec.box(rank);
    Box nodes;
    for (int dim = 0; dim < ndim(); ++dim) {
      const int64_t start = shard.offset[dim];
      const int64_t overlap = has_particles() ? 0 : 1;
      const int64_t count = std::min(shard.shape[dim] + overlap, nodes_[dim] - start);
      // A shard of just the last node has no cell, and the piece before it has that node.
      writes &= shard.shape[dim] > 0 && (count > overlap || nodes_[dim] == 1);
      nodes.offset.push_back(start);
      nodes.shape.push_back(count);
    }
    pieces.push_back(writes ? std::optional(nodes) : std::nullopt);
  }
  return pieces;
}

VtkExtent VtkStep::extent_of(const Box& nodes) const {
  VtkExtent extent = {};
  for (int dim = 0; dim < ndim(); ++dim) {
    extent[2 * axes_[dim]] = nodes.offset[dim];
    extent[2 * axes_[dim] + 1] = nodes.offset[dim] + nodes.shape[dim] - 1;
  }
  return extent;
}

VtkPiece VtkStep::describe_piece(int64_t member) const {
  const Box& nodes = pieces_[member].value();
  VtkPiece piece = {std::to_string(member) + (has_particles() ? ".vtp" : ".vti"), extent_of(nodes),
                    nodes.shape.numel(), 1};
  for (const int64_t count : nodes.shape) piece.cells *= count - 1;
  return piece;
}

std::string VtkStep::field_data_of(const std::vector<NamedArray>& fields) const {
  std::string text;
  const auto add_attributes = [&](const std::string& prefix, const Attributes& attributes) {
    for (const auto& [name, value] : attributes) text += vtk_field_data(prefix + name, value);
  };
  add_attributes("", target_.options.attributes);
  add_attributes("time:", target_.options.time_attributes);
  for (const NamedArray& field : fields) {
    add_attributes(field.name + ":", field.attributes);
    if (field.values.ndim() == 0)
      text += vtk_field_data(field.name, without_partial(field.values).local().to(Device::cpu()));
  }
  return text;
}

// Returns the member's part of a field in VTK's order, where x varies fastest after the components.
// The result is undefined if the member writes no piece.
Tensor VtkStep::gather_array(const ShardTensor& values, const VtkArray& array,
                             int64_t member) const {
  const Shape& shape = values.shape();
  std::vector<Box> wanted;
  for (const std::optional<Box>& nodes : pieces_) {
    Box& box = wanted.emplace_back(whole(shape));
    for (int dim = 0; dim < ndim(); ++dim) {
      box.offset[dim] = nodes ? nodes->offset[dim] : 0;
      box.shape[dim] =
          !nodes ? 0 : nodes->shape[dim] - (array.role == VtkArray::Role::kCellData ? 1 : 0);
    }
  }
  Tensor stored;
  Tensor view;
  if (pieces_[member]) {
    Shape stored_shape = wanted[member].shape;
    std::vector<int> order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    for (int dim = 0; dim < ndim(); ++dim) {
      order[dim] = ndim() - 1 - axes_[dim];
      stored_shape[order[dim]] = wanted[member].shape[dim];
    }
    const bool is_padded = shape.size() == ndim() + 1 && shape[ndim()] != array.components;
    if (is_padded) stored_shape[ndim()] = array.components;
    stored = allocate_local("append", target_.mesh.state().members.get(), stored_shape,
                            values.dtype(), Device::cpu());
    if (is_padded) stored.fill(0);
    view = (is_padded ? stored.slice(ndim(), 0, shape[ndim()]) : stored).permute(order);
  }
  gather_piece("append", without_partial(values), wanted, view);
  return stored;
}

void VtkStep::write(const std::vector<NamedArray>& fields, const std::string& path,
                    const std::string& key,
                    absl::FunctionRef<void(SeriesStore::Task)> submit) const {
  const DeviceMesh& mesh = target_.mesh;
  if (!mesh.is_member()) return;
  const int64_t member = ravel_index(whole(mesh.shape()), mesh.coordinate());
  const auto open_folder = [path, key] {
    refresh_path(joined_key(path, key));
    return Folder(path);
  };
  if (member == 0) {
    std::vector<VtkPiece> pieces;
    for (int64_t other = 0; other < std::ssize(pieces_); ++other) {
      if (pieces_[other]) pieces.push_back(describe_piece(other));
    }
    submit([open_folder, name = joined_key(key, summary_name(target_.options)),
            text = vtk_summary(dataset_, pieces)] { open_folder().write(name, text); });
  }

  const std::string field_data = field_data_of(fields);
  const bool writes = pieces_[member].has_value();
  const auto file = std::make_shared<VtkPieceFile>();
  if (writes) {
    const VtkPiece piece = describe_piece(member);
    submit([open_folder, file, name = joined_key(key, piece.file),
            start = vtk_piece_start(dataset_, piece, field_data)] {
      file->create(open_folder(), name, start);
    });
  }
  for (const VtkArray& array : dataset_.arrays) {
    const DType dtype = array.dtype;
    if (array.role == VtkArray::Role::kVerts) {
      if (!writes) continue;
      submit([file, dtype, first = array.name == "offsets" ? 1 : 0,
              count = pieces_[member]->shape[0]] {
        file->add_array(consecutive_vertex_numbers(first, count, dtype));
      });
      continue;
    }
    const Tensor values = gather_array(
        std::ranges::find(fields, array.name, &NamedArray::name)->values, array, member);
    if (!writes) continue;
    submit([file, values, dtype] {
      file->add_array(values.dtype() == dtype ? values : values.astype(dtype));
    });
  }
  if (writes) submit([file] { file->finish(); });
}

std::string VtkStep::summary_name(const SeriesOptions& options) {
  return options.positions.empty() ? "step.pvti" : "step.pvtp";
}

bool VtkStep::is_step_file(const std::string& name) {
  const std::filesystem::path path = name;
  const std::string stem = path.stem();
  return name == "step.pvti" || name == "step.pvtp" ||
         ((path.extension() == ".vti" || path.extension() == ".vtp") &&
          std::ranges::all_of(stem, absl::ascii_isdigit));
}

}  // namespace shardtensor::internal
