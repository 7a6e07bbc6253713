#include "shardtensor/ops/points/grid_locator.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "shardtensor/core/lineage.h"
#include "shardtensor/mesh/layout.h"
#include "shardtensor/mesh/mesh_state.h"
#include "shardtensor/ops/indexing/index_lists.h"
#include "shardtensor/ops/indexing/peers.h"
#include "shardtensor/ops/points/coordinates.h"

namespace shardtensor::internal {

GridLocator::GridLocator(ShardSpec grid, const ShardTensor& positions, const GridGeometry& geometry)
    : grid_(std::move(grid)) {
  const Shape& shape = positions.shape();
  if (shape.size() != 2 || shape[1] < 1 || shape[1] > GridTransfer::kMostDims ||
      is_complex(positions.dtype()))
    throw_invalid_argument(
        "the positions have to be real and [count, coordinates], with 1 to 3 coordinates");
  if (positions.mesh() != grid_.mesh())
    throw_invalid_argument("the grid, %s, is on another mesh; redistribute the positions to that",
                           to_string(grid_));
  transfer_.dims = static_cast<int>(shape[1]);
  const Layout& layout = grid_.layout();
  if (layout.ndim() < dims() || std::count(&layout.shape()[0], &layout.shape()[0] + dims(), 0) > 0)
    throw_invalid_argument(
        "the grid has the shape %s, and needs an extent of 1 or more for each of the %d "
        "coordinates",
        to_string(layout.shape()), dims());
  const Shape& lengths = layout.topology().shape();
  for (int axis = 0; axis < lengths.size(); ++axis) {
    const Placement& placement = layout.placements()[axis];
    if (lengths[axis] > 1 && placement.is_shard() && placement.dim() < dims())
      axes_.push_back(axis);
  }

  const std::vector<double> origin = per_coordinate("origin", geometry.origin, dims(), 0.0);
  const std::vector<double> spacing = per_coordinate("spacing", geometry.spacing, dims(), 1.0);
  const std::vector<bool> periodic = per_coordinate("periodic", geometry.periodic, dims(), false);
  const double epsilon = at_least_single(positions.dtype()) == DType::kFloat32
                             ? std::numeric_limits<float>::epsilon()
                             : std::numeric_limits<double>::epsilon();
  const Box own = grid_.local_box();
  for (int dim = 0; dim < dims(); ++dim) {
    if (!std::isfinite(origin[dim]) || !std::isnormal(spacing[dim]) || spacing[dim] < 0)
      throw_invalid_argument(
          "dimension %d has the origin %g and the spacing %g; both have to be finite, and the "
          "spacing positive",
          dim, origin[dim], spacing[dim]);
    const int64_t extent = layout.shape()[dim];
    transfer_.lines[dim] = {
        .origin = origin[dim],
        .inverse_spacing = 1 / spacing[dim],
        .slack = 2 * epsilon * (std::abs(origin[dim]) / spacing[dim] + static_cast<double>(extent)),
        .extent = extent,
        .first = own.offset[dim],
        .length = own.shape[dim],
        .margin = layout.pieces(dim) > 1 ? 1 : 0,
        .is_periodic = periodic[dim],
        .is_differentiated = false};
    ends_.emplace_back();
    peer_terms_.emplace_back();
    for (int64_t piece = 0; piece < layout.pieces(dim); ++piece) {
      Coordinate place = Shape::filled(lengths.size(), 0);
      layout.move_to_piece(dim, piece, place);
      int64_t term = 0;
      for (const int axis : axes_) term = term * lengths[axis] + place[axis];
      ends_[dim].push_back(layout.cut_points(dim)[piece + 1]);
      peer_terms_[dim].push_back(term);
    }
  }
}

GridTransfer GridLocator::transfer(GridTransfer::Pass pass, unsigned derivatives) const {
  GridTransfer result = transfer_;
  result.pass = pass;
  for (int dim = 0; dim < dims(); ++dim)
    result.lines[dim].is_differentiated = (derivatives >> dim & 1) != 0;
  return result;
}

uint64_t GridLocator::hash() const {
  uint64_t hash = 0;
  for (const GridTransfer::Line& line : std::span(transfer_.lines, dims()))
    hash = hash_of("Line", hash, line.origin, line.inverse_spacing, line.extent, line.is_periodic);
  return hash;
}

GridLocator::Owners GridLocator::owners_of(const ShardTensor& positions,
                                           const std::vector<int64_t>& rows) const {
  std::string problem;
  Owners owners = {std::vector<int64_t>(rows.size())};
  const auto find_all = [&](const auto* coordinates) {
    for (size_t at = 0; at < rows.size(); ++at) {
      for (int dim = 0; dim < dims(); ++dim) {
        const double coordinate = coordinates[rows[at] * dims() + dim];
        int64_t cell = 0;
        double fraction = 0;
        if (!transfer_.lines[dim].locate(coordinate, cell, fraction)) {
          problem = describe_outside(positions.local_box().offset[0] + rows[at], dim, coordinate);
          return;
        }
        if (transfer_.lines[dim].margin == 0) continue;
        const auto piece = std::ranges::upper_bound(ends_[dim], cell) - ends_[dim].begin();
        owners.peers[at] += peer_terms_[dim][piece];
      }
    }
  };
  if (!rows.empty()) {
    const Tensor part = compact_on_cpu(positions.local(), positions.dtype());
    part.dtype() == DType::kFloat32 ? find_all(part.elements<float>())
                                    : find_all(part.elements<double>());
  }

  // The members agree on the worst of their outcomes, and gather the details only of an error.
  enum Outcome : uint8_t { kNoneAsked, kAllFound, kSomeOutside };
  int64_t outcome = !problem.empty() ? kSomeOutside : rows.empty() ? kNoneAsked : kAllFound;
  if (positions.spec().layout().pieces(0) > 1) {
    ProcessGroup& members = *grid_.mesh().state().cpu_members();
    outcome = largest_among(members, outcome);
    if (outcome == kSomeOutside) throw_first_problem(members, problem);
  }
  if (!problem.empty()) fail_operands(problem);
  owners.are_any_asked = outcome == kAllFound;
  return owners;
}

std::string GridLocator::describe_outside(int64_t row, int dim, double coordinate) const {
  const GridTransfer::Line& line = transfer_.lines[dim];
  if (!std::isfinite(coordinate) || line.is_periodic)
    return absl::StrFormat(
        "point %d has the coordinate %g along dimension %d; it has to be a finite number of "
        "spacings from the origin",
        row, coordinate, dim);
  return absl::StrFormat(
      "point %d has the coordinate %.12g along dimension %d, where the grid reaches from %.12g to "
      "%.12g; clip the positions, pad the grid, or make that dimension periodic. A grid's "
      "components come last",
      row, coordinate, dim, line.origin,
      line.origin + static_cast<double>(line.extent - 1) / line.inverse_spacing);
}

}  // namespace shardtensor::internal
