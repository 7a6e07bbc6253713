#include "shardtensor/stencil/cell_space.h"

#include <algorithm>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/halo_walls.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/stencil/stray_reads.h"

namespace shardtensor::internal {
namespace {

// A limit on ratios and steps keeps their products with indices within 64 bits.
constexpr int64_t kLargestRatio = 1 << 16;

void check_tensor(const char* operation, const KernelField& field, const DeviceMesh& mesh) {
  const ShardTensor& tensor = field.tensor;
  if (tensor.state(operation).local.dtype() != field.parameter.dtype) {
    fail_argument("%s: the function takes %s as %s, but got %s; make the two dtypes the same",
                  operation, name_of(field), to_string(field.parameter.dtype), to_string(tensor));
  }
  refuse_hidden_tangent(operation, tensor);
  if (is_differentiated(tensor)) {
    fail_argument(
        "%s: %s needs a gradient, which a kernel cannot give; write the step with operators and "
        "wrap it in compile, which fuses it and its gradient, or pass the tensor's detach()",
        operation, to_string(tensor));
  }
  if (field.parameter.role == Role::kReadAround) {
    for (const WallFace& face : faces_of(field.state().halo.get()))
      refuse_gradient(operation, face.values);
  }
  if (SavedTensorHooks* hooks = thread_context.saved_tensor_hooks) hooks->see(tensor);
  const ShardSpec& spec = field.state().spec;
  if (spec.mesh().state().device.type != mesh.state().device.type) {
    fail_argument("%s: the cells are on %s and %s on %s; redistribute it to their mesh first",
                  operation, to_string(mesh.device()), name_of(field), to_string(tensor.device()));
  }
  if (!is_output(field.parameter.role)) return;
  if (has_partial(spec)) {
    fail_argument(
        "%s: %s is placed %s, and would be counted once per term; give it Shard or Replicate "
        "placements",
        operation, name_of(field), to_string(tensor.placements()));
  }
  if (spec.mesh() != mesh) {
    fail_argument("%s: the outputs are on %s and %s; use one call per mesh", operation,
                  to_string(mesh), to_string(tensor.mesh()));
  }
}

void find_components(const char* operation, KernelField& field) {
  const int count = field.parameter.count;
  if (count == 0) return;
  const Shape& shape = field.shape();
  const int dim = normalize_dim(operation, field.argument->component_dim, shape.size());
  if (shape[dim] != count) {
    fail_argument(
        "%s: the function takes %d components of %s, but dimension %d of its shape %s has %d; if "
        "they lie along another dimension, pass components_along(field, dim)",
        operation, count, name_of(field), dim, to_string(shape), shape[dim]);
  }
  field.component_dim = dim;
}

void check_length(const CellSpace& space, const char* what, size_t length) {
  if (length == 0 || std::cmp_equal(length, space.shape.size())) return;
  fail_argument("%s: %s has %d entries, but the cells have shape %s; give one per dimension",
                space.operation, what, length, to_string(space.shape));
}

int64_t checked_factor(const CellSpace& space, const char* what, int64_t factor) {
  if (factor >= 1 && factor <= kLargestRatio) return factor;
  fail_argument("%s: got the %s %d; use one from 1 to %d", space.operation, what, factor,
                kLargestRatio);
}

void check_box(const CellSpace& space, const Box& box) {
  const int ndim = space.shape.size();
  bool is_within = box.offset.size() == ndim && box.shape.size() == ndim;
  for (int dim = 0; is_within && dim < ndim; ++dim) {
    is_within = box.offset[dim] >= 0 && box.shape[dim] >= 0 &&
                box.shape[dim] <= space.shape[dim] - box.offset[dim];
  }
  if (is_within) return;
  fail_argument(
      "%s: the box with offset %s and shape %s does not lie within the cells, which have shape "
      "%s; give it in global indices",
      space.operation, to_string(box.offset), to_string(box.shape), to_string(space.shape));
}

void select_cells(const Cells& cells, CellSpace& space) {
  const int ndim = space.shape.size();
  if (cells.box) check_box(space, *cells.box);
  space.box = cells.box ? *cells.box : whole(space.shape);
  check_length(space, "the margin", cells.margin.size());
  check_length(space, "the step", cells.step.size());
  space.is_strided = cells.color.has_value();
  for (int dim = 0; dim < ndim; ++dim) {
    const Sides<int64_t> margin = cells.margin.empty() ? 0 : cells.margin[dim];
    if (std::min(margin.before, margin.after) < 0) {
      fail_argument(
          "%s: the margin {%d, %d} of dimension %d is negative; ghost cells are never visited",
          space.operation, margin.before, margin.after, dim);
    }
    const int64_t step = cells.step.empty() ? 1 : checked_factor(space, "step", cells.step[dim]);
    int64_t& length = space.box.shape[dim];
    const int64_t skipped = std::min(margin.before, length);
    space.box.offset[dim] += skipped;
    length -= skipped + std::min(margin.after, length - skipped);
    if (length > 0 && step > 1) length -= (length - 1) % step;
    space.step.push_back(step);
    space.is_strided = space.is_strided || step > 1;
  }
  space.color = cells.color;
  if (cells.color && *cells.color != 0 && *cells.color != 1)
    fail_argument("%s: got the color %d; use 0 or 1", space.operation, *cells.color);
}

[[noreturn]] void fail_shape(const CellSpace& space, const KernelField& field, const char* remedy) {
  fail_argument("%s: the cells have shape %s and %s has shape %s; %s", space.operation,
                to_string(space.shape), name_of(field), to_string(field.shape()), remedy);
}

// Says how the field's dimension `dim` lies against the dimension `cell_dim` of the cells.
FieldDim match_dim(const CellSpace& space, const KernelField& field, int cell_dim, int dim,
                   bool has_selection) {
  const FieldArgument& argument = *field.argument;
  FieldDim along = {dim};
  if (argument.resolution != Resolution::kSame) {
    (argument.resolution == Resolution::kFiner ? along.multiplier : along.divisor) =
        argument.ratio->empty() ? 2 : checked_factor(space, "ratio", (*argument.ratio)[cell_dim]);
  }
  const int64_t ratio = along.multiplier * along.divisor;
  const int64_t extent = field.shape()[dim];
  const int64_t cells = space.shape[cell_dim];
  const Sides<int64_t> width = field.ghost_width(along);
  const bool has_ghosts = width.before + width.after > 0;
  if (extent == 1 && cells != 1 && ratio == 1 && !has_ghosts && !is_output(field.parameter.role))
    return {};

  // Extents that differ by accident are an error, so staggering needs some other sign of intent.
  const bool may_differ = ratio > 1 || has_ghosts || has_selection;
  if (std::abs(extent * along.divisor - cells * along.multiplier) > (may_differ ? ratio : 0)) {
    if (along.multiplier > 1)
      fail_shape(space, field,
                 "a finer field has the cells' extents times the ratio, to within one coarse cell");
    if (along.divisor > 1)
      fail_shape(
          space, field,
          "a coarser field has the cells' extents over the ratio, to within one coarse cell");
    fail_shape(space, field,
               "make them equal, or mark another grid with finer or coarser. A staggered extent "
               "may differ by one if the field is read through an At with ghost cells there, or if "
               "the call has a box or a margin");
  }
  if (field.parameter.role == Role::kReadAround)
    along.reach = {width.before, along.multiplier - 1 + width.after};
  if (space.box.empty()) return along;
  const int64_t last_cell = space.box.offset[cell_dim] + space.box.shape[cell_dim] - 1;
  const int64_t room = extent + width.after - 1 - along.index_of(last_cell);
  if (room < 0) {
    fail_shape(space, field,
               "the last cells have no counterpart in it; leave them out with a box or a margin, "
               "or read it through an At with ghost cells there");
  }
  along.reach.after = std::min(along.reach.after, room);
  return along;
}

void match_dims(const CellSpace& space, KernelField& field, bool has_selection) {
  if (field.argument->ratio != nullptr)
    check_length(space, "a ratio", field.argument->ratio->size());
  const int missing = space.shape.size() - field.grid_ndim();
  if (missing < 0 || (missing > 0 && is_output(field.parameter.role))) {
    fail_shape(
        space, field,
        "give both the same number of dimensions, or take its components as Components<T, N> "
        "or At<T, N>");
  }
  for (int dim = 0; dim < space.shape.size(); ++dim) {
    field.dims.push_back(
        dim < missing ? FieldDim()
                      : match_dim(space, field, dim, field.grid_dim(dim - missing), has_selection));
  }
}

// An `At` on an output may read only its own cell, and cells that the kernel does not visit.
void limit_reads_of_output(const CellSpace& space, KernelField& field) {
  field.is_also_output = true;
  field.uses_ghosts = field.uses_ghosts && space.is_strided;
  field.has_corners = field.has_corners && !space.color;
  for (int dim = 0; dim < space.shape.size(); ++dim) {
    Sides<int64_t>& reach = field.dims[dim].reach;
    const int64_t most = space.color ? 1 : space.step[dim] - 1;
    reach = {std::min(reach.before, most), std::min(reach.after, most)};
  }
}

void check_repeated_fields(CellSpace& space) {
  for (const KernelField& output : space.fields) {
    if (!is_output(output.parameter.role)) continue;
    for (KernelField& field : space.fields) {
      if (&field == &output || &field.state() != &output.state()) continue;
      if (is_output(field.parameter.role) || field.component_dim != output.component_dim ||
          field.argument->resolution != Resolution::kSame || field.argument->is_constant) {
        fail_argument(
            "%s: %s and %s are one tensor, which can only be an output and a plain input on the "
            "same cells; write to empty_like(input) instead",
            space.operation, name_of(output), name_of(field));
      }
      limit_reads_of_output(space, field);
    }
  }
}

// A function whose `At`s can all read only offset 0 was probably given the result of an operator.
void check_some_neighbors(const CellSpace& space) {
  const KernelField* first = nullptr;
  int count = 0;
  for (const KernelField& field : space.fields) {
    if (field.parameter.role != Role::kReadAround) continue;
    if (field.state().halo != nullptr || field.argument->resolution != Resolution::kSame) return;
    if (count++ == 0) first = &field;
  }
  if (first == nullptr) return;
  fail_argument("%s: %s has no ghost cells%s; %s. For offset 0 alone, use map or a plain parameter",
                space.operation, name_of(*first), count > 1 ? ", and nor has any other" : "",
                kHowToKeepGhosts);
}

}  // namespace

Box CellSpace::own_box() const {
  const Box& held = lead().own_box;
  Box own;
  for (const FieldDim& along : lead().dims) {
    own.offset.push_back(held.offset[along.dim]);
    own.shape.push_back(held.shape[along.dim]);
  }
  return intersect(own, box);
}

size_t find_lead(const char* operation, std::span<const FieldArgument> arguments,
                 std::span<const Parameter> parameters) {
  size_t index = 0;
  for (const Parameter& parameter : parameters) {
    if (is_output(parameter.role)) return index;
    if (takes_field(parameter.role)) ++index;
  }
  if (arguments[0].resolution != Resolution::kSame) {
    fail_argument(
        "%s: with no output, the first field gives the cells, so it cannot be finer or "
        "coarser; put another first",
        operation);
  }
  return 0;
}

CellSpace checked_cell_space(const char* operation, const Cells& cells,
                             std::span<const FieldArgument> arguments,
                             std::span<const Parameter> parameters, size_t lead_index) {
  const DeviceMesh& mesh = arguments[lead_index].tensor->mesh();
  CellSpace space;
  space.operation = operation;
  space.device = mesh.device();
  space.lead_index = lead_index;
  int inputs = 0;
  int outputs = 0;
  for (int position = 0; position < std::ssize(parameters); ++position) {
    const Parameter& parameter = parameters[position];
    if (!takes_field(parameter.role)) continue;
    const FieldArgument& argument = arguments[space.fields.size()];
    KernelField& field = space.fields.emplace_back(
        argument, parameter, position, is_output(parameter.role) ? outputs++ : inputs++);
    check_tensor(operation, field, mesh);
    find_components(operation, field);
    const Halo* halo = field.state().halo.get();
    field.uses_ghosts = parameter.role == Role::kReadAround && halo != nullptr;
    field.has_corners = !field.uses_ghosts || halo->options.corners;
  }
  const KernelField& lead = space.lead();
  for (int dim = 0; dim < lead.grid_ndim(); ++dim)
    space.shape.push_back(lead.shape()[lead.grid_dim(dim)]);
  for (const Parameter& parameter : parameters) {
    if (parameter.role != Role::kIndex || parameter.count == space.shape.size()) continue;
    fail_argument(
        "%s: the function takes a CellIndex<%d>, but the cells have shape %s; use CellIndex<%d>",
        operation, parameter.count, to_string(space.shape), space.shape.size());
  }
  select_cells(cells, space);
  for (KernelField& field : space.fields)
    match_dims(space, field, cells.box || !cells.margin.empty());
  check_repeated_fields(space);
  check_some_neighbors(space);
  return space;
}

std::string name_of(const KernelField& field) {
  return absl::StrFormat("%s %d", is_output(field.parameter.role) ? "output" : "input",
                         field.number);
}

}  // namespace shardtensor::internal
