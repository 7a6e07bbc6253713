#pragma once

// This file checks the arguments of a kernel, and works out how each field lies against the cells.
// Everything here is in global terms, and so is the same on every rank.

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <optional>
#include <span>
#include <string>

#include "shardtensor/core/tensor_state.h"
#include "shardtensor/stencil/cell_kernel.h"

namespace shardtensor::internal {

/// Says where a field is read along one dimension of the cells.
struct FieldDim {
  static constexpr int kBroadcast = -1;

  bool is_broadcast() const { return dim == kBroadcast; }
  /// Returns the field's index at which the cell with the index `cell` reads offset 0.
  int64_t index_of(int64_t cell) const { return divisor == 1 ? cell * multiplier : cell / divisor; }
  /// Returns the first cell whose `index_of` is at least `index`.
  int64_t first_cell_from(int64_t index) const {
    return ceil_div(std::max<int64_t>(index, 0) * divisor, multiplier);
  }

  int dim = kBroadcast;  ///< This is the field's own dimension.
  int64_t multiplier = 1;
  int64_t divisor = 1;
  Sides<int64_t> reach = 0;  ///< This says how far a cell may read.
};

/// A field as one kernel uses it.
struct KernelField {
  KernelField(const FieldArgument& its_argument, const Parameter& its_parameter, int its_position,
              int its_number)
      : tensor(*its_argument.tensor),
        argument(&its_argument),
        parameter(its_parameter),
        position(its_position),
        number(its_number) {}

  const TensorState& state() const { return *tensor.shared_state(); }
  const Shape& shape() const { return state().layout().shape(); }
  /// Returns the number of its dimensions other than that of its components.
  int grid_ndim() const { return shape().size() - (component_dim ? 1 : 0); }
  /// Returns the one of those dimensions that has the position `index` among them.
  int grid_dim(int index) const {
    return index + (component_dim && index >= *component_dim ? 1 : 0);
  }
  /// Returns the widths of the ghost cells that the kernel may read along a dimension of the cells.
  Sides<int64_t> ghost_width(const FieldDim& along) const {
    return uses_ghosts && !along.is_broadcast() ? state().halo->options.width[along.dim] : 0;
  }

  /// This is the caller's tensor, until it is replaced by a copy that lies over the cells.
  ShardTensor tensor;
  const FieldArgument* argument;
  Parameter parameter;
  int position;  ///< This is its position among the parameters.
  int number;    ///< Errors call the field "input `number`" or "output `number`".
  std::optional<int> component_dim;
  absl::InlinedVector<FieldDim, 4> dims;  ///< There is one for each dimension of the cells.
  Box own_box;  ///< On a member of the mesh, `align_fields` sets this to the local box of `tensor`.
  bool uses_ghosts = false;
  bool has_corners = true;
  /// This says whether the field is an input that the kernel also writes.
  bool is_also_output = false;
  /// This says whether the field is an input that this rank could overwrite before reading it.
  bool may_be_overwritten = false;
};

/// The cells that a kernel visits, and its fields.
struct CellSpace {
  /// Returns the field whose cells are visited. The ranks that hold them compute them.
  const KernelField& lead() const { return fields[lead_index]; }
  bool has_all_cells() const { return !is_strided && box.shape == shape; }
  /// Returns the part of `box` that this rank computes. It has to be a member of the mesh.
  Box own_box() const;

  const char* operation;
  Device device;
  Shape shape;
  Box box;  ///< Its first and last indices are among those that `step` selects.
  Shape step;
  std::optional<int> color;
  bool is_strided;  ///< This says whether the kernel skips some cells within `box`.
  absl::InlinedVector<KernelField, 8> fields;
  size_t lead_index;
};

/// Returns the position among `arguments` of the field whose cells are visited.
size_t find_lead(const char* operation, std::span<const FieldArgument> arguments,
                 std::span<const Parameter> parameters);

/// Throws unless the `arguments` suit the `parameters` and the `cells`. `lead_index` is what
/// `find_lead` returned.
CellSpace checked_cell_space(const char* operation, const Cells& cells,
                             std::span<const FieldArgument> arguments,
                             std::span<const Parameter> parameters, size_t lead_index);

/// Returns a text such as "input 2".
std::string name_of(const KernelField& field);

}  // namespace shardtensor::internal
