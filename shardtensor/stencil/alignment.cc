#include "shardtensor/stencil/alignment.h"

#include <algorithm>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/spec_builder.h"

namespace shardtensor::internal {
namespace {

// Returns the placement under which a field is cut along a mesh axis as the cells are.
Placement placement_over_cells(const CellSpace& space, const KernelField& field, int axis) {
  const Placement placement = space.lead().tensor.placements()[axis];
  for (int dim = 0; dim < space.shape.size(); ++dim) {
    if (placement == Shard(space.lead().dims[dim].dim) && !field.dims[dim].is_broadcast())
      return Shard(field.dims[dim].dim);
  }
  return Replicate();
}

// Returns whether each piece of the field has what the same piece of the cells may read.
bool pieces_cover_cells(const CellSpace& space, const KernelField& field, int dim) {
  const FieldDim& along = field.dims[dim];
  const CutPoints cells = space.lead().state().layout().cut_points(space.lead().dims[dim].dim);
  const CutPoints held = field.state().layout().cut_points(along.dim);
  if (held.pieces() != 1 && held.pieces() != cells.pieces()) return false;
  const Sides<int64_t> width = field.ghost_width(along);
  for (int64_t piece = 0; piece < held.pieces(); ++piece) {
    const bool is_whole = held.pieces() == 1;
    const int64_t start = std::max(is_whole ? 0 : cells[piece], space.box.offset[dim]);
    const int64_t stop = std::min(is_whole ? INT64_MAX : cells[piece + 1],
                                  space.box.offset[dim] + space.box.shape[dim]);
    if (start >= stop) continue;
    const int64_t first = along.index_of(start);
    const int64_t last = along.index_of(stop - 1);
    if (first - along.reach.before < held[piece] - width.before ||
        last + along.reach.after >= held[piece + 1] + width.after)
      return false;
    // From a ghost cell, an offset along another dimension leads to a corner.
    if (field.uses_ghosts && !field.state().halo->options.corners &&
        (first < held[piece] || last >= held[piece + 1]))
      return false;
  }
  return true;
}

// Returns whether the field has the lead's spec, and its elements lie over the lead's.
bool lies_as_lead(const CellSpace& space, const KernelField& field) {
  const KernelField& lead = space.lead();
  return field.argument->resolution == Resolution::kSame &&
         field.component_dim == lead.component_dim &&
         (&field == &lead || field.state().spec == lead.state().spec);
}

bool is_aligned(const CellSpace& space, const KernelField& field) {
  const KernelField& lead = space.lead();
  if (field.tensor.mesh() != lead.tensor.mesh()) return false;
  const std::vector<Placement>& placements = field.tensor.placements();
  for (int axis = 0; axis < std::ssize(placements); ++axis) {
    if (lead.tensor.mesh().shape()[axis] == 1) continue;
    // All the replicas of an output have to be written.
    if (placements[axis].is_replicate() && !is_output(field.parameter.role)) continue;
    if (placements[axis] != placement_over_cells(space, field, axis)) return false;
  }
  for (int dim = 0; dim < space.shape.size() && !space.box.empty(); ++dim) {
    if (!field.dims[dim].is_broadcast() && !pieces_cover_cells(space, field, dim)) return false;
  }
  return true;
}

// Returns the lengths of the pieces of a dimension of `extent` that lie over those of `cells`.
std::vector<int64_t> lengths_over(const CutPoints& cells, const FieldDim& along, int64_t extent) {
  std::vector<int64_t> lengths;
  int64_t start = 0;
  for (int64_t piece = 1; piece <= cells.pieces(); ++piece) {
    const int64_t stop =
        piece == cells.pieces() ? extent : std::min(along.index_of(cells[piece]), extent);
    lengths.push_back(stop - std::exchange(start, stop));
  }
  return lengths;
}

ShardSpec spec_over_cells(const CellSpace& space, const KernelField& field) {
  const KernelField& lead = space.lead();
  const Shape& shape = field.shape();
  std::vector<Placement> placements = lead.tensor.placements();
  for (int axis = 0; axis < std::ssize(placements); ++axis)
    placements[axis] = placement_over_cells(space, field, axis);
  std::vector<std::vector<int64_t>> lengths(shape.size());
  for (int dim = 0; dim < space.shape.size(); ++dim) {
    const FieldDim& along = field.dims[dim];
    const CutPoints cells = lead.state().layout().cut_points(lead.dims[dim].dim);
    if (!along.is_broadcast() && cells.pieces() > 1)
      lengths[along.dim] = lengths_over(cells, along, shape[along.dim]);
  }
  return ShardSpec(lead.tensor.mesh(), shape, std::move(placements), Cuts(std::move(lengths)));
}

bool keeps_ghosts(const HaloOptions& options) {
  for (size_t dim = 0; dim < options.width.size(); ++dim) {
    const Sides<Edge>& edges = options.boundary[dim];
    if ((edges.before.kind == Edge::Kind::kKeep && options.width[dim].before > 0) ||
        (edges.after.kind == Edge::Kind::kKeep && options.width[dim].after > 0)) {
      return true;
    }
  }
  return false;
}

// Returns the halo that a copy of the field under `spec` needs, or null.
std::shared_ptr<const Halo> halo_of_copy(const CellSpace& space, const KernelField& field,
                                         const ShardSpec& spec) {
  if (!field.uses_ghosts && field.argument->resolution != Resolution::kCoarser) return nullptr;
  HaloOptions options;
  if (field.uses_ghosts) {
    options = field.state().halo->options;
  } else {
    options.width.resize(field.tensor.ndim());
    options.boundary.assign(field.tensor.ndim(), Constant(Scalar(0).to(field.tensor.dtype(), "")));
  }
  if (keeps_ghosts(options) && spec == field.tensor.spec()) {
    fail_argument(
        "%s: %s has a Keep() edge, and some cells would read ghost cells that it lacks; give it "
        "corners, leave the last cells out with a margin, or cut the finer grid at multiples of "
        "the ratio",
        space.operation, name_of(field));
  }
  if (keeps_ghosts(options)) {
    fail_argument(
        "%s: %s has a Keep() edge and is under %s, and moving it to %s, where the cells are, would "
        "lose the ghost cells that it keeps; give it that spec",
        space.operation, name_of(field), to_string(field.tensor.spec()), to_string(spec));
  }
  options.corners = options.corners || field.shape() != space.lead().shape() ||
                    field.argument->resolution != Resolution::kSame;
  // The cells of two ranks may share a coarse cell, which only the later rank owns.
  for (const FieldDim& along : field.dims) {
    if (along.divisor > 1) ++options.width[along.dim].after;
  }
  return make_halo(spec, std::move(options));
}

void replace_by_copy(const CellSpace& space, KernelField& field, const ShardSpec& spec) {
  const ShardTensor& given = *field.argument->tensor;
  const OperatorCall call(space.operation, given);
  const std::shared_ptr<const Halo> halo = halo_of_copy(space, field, spec);
  if (halo == nullptr && !is_output(field.parameter.role)) {
    field.tensor = reshard_if_needed(given, spec);
    return;
  }
  permit_move(space.operation, given.spec().layout(), spec.layout());
  field.tensor = redistribute_as(space.operation, given, spec, halo);
  field.uses_ghosts = halo != nullptr;
}

// Each rank has to hold whole values, and all the components of its cells.
void settle_lead(CellSpace& space) {
  KernelField& lead = space.fields[space.lead_index];
  const ShardSpec& spec = lead.state().spec;
  const bool splits_components =
      lead.component_dim && spec.layout().pieces(*lead.component_dim) > 1;
  if (!splits_components && !has_partial(spec)) return;
  const OperatorCall call(space.operation, *lead.argument->tensor);
  SpecBuilder builder(spec);
  if (splits_components) builder.unshard(*lead.component_dim, Replicate());
  replace_by_copy(space, lead, builder.partial_to_replicate().spec());
}

Box own_box_of(const KernelField& field) {
  const auto& place = field.state().mesh().coordinate;
  return place ? field.state().layout().box_at(*place) : Box();
}

}  // namespace

void align_fields(CellSpace& space) {
  settle_lead(space);
  const Box lead_box = own_box_of(space.lead());
  for (KernelField& field : space.fields) {
    if (lies_as_lead(space, field)) {
      field.own_box = lead_box;
      continue;
    }
    if (!is_aligned(space, field)) replace_by_copy(space, field, spec_over_cells(space, field));
    field.own_box = own_box_of(field);
  }
}

void store_copied_outputs(const CellSpace& space) {
  for (const KernelField& field : space.fields) {
    if (!is_output(field.parameter.role) || !is_copy(field)) continue;
    const OperatorCall call(space.operation, *field.argument->tensor);
    write(*field.argument->tensor, ShardView{field.state().layout(), field.tensor.local()});
  }
}

}  // namespace shardtensor::internal

shardtensor::ShardSpec shardtensor::aligned_spec(const ShardSpec& spec, const Shape& shape) {
  const internal::OperatorCall call("aligned_spec", spec);
  if (shape.size() != spec.shape().size()) {
    internal::fail_argument("aligned_spec: got the shape %s for %s; give it as many dimensions",
                            to_string(shape), to_string(spec));
  }
  internal::check_shape("aligned_spec", shape);
  internal::SpecBuilder builder(spec);
  for (int dim = 0; dim < shape.size(); ++dim) {
    const int64_t from = std::max<int64_t>(spec.shape()[dim], 1);
    const int64_t to = std::max<int64_t>(shape[dim], 1);
    // This finds the nearest whole ratio, but takes extents that differ by one as staggered.
    const auto ratio = [](int64_t a, int64_t b) { return a - b <= 1 ? 1 : (a + b / 2) / b; };
    const internal::FieldDim along = {dim, ratio(to, from), ratio(from, to)};
    const internal::CutPoints cells = spec.layout().cut_points(dim);
    builder.resize(dim, shape[dim]);
    if (cells.pieces() > 1) builder.lengths[dim] = internal::lengths_over(cells, along, shape[dim]);
  }
  return builder.spec();
}
