#include "shardtensor/ops/points/grid_exchange.h"

#include "shardtensor/collectives/executor/executor.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/rows.h"
#include "shardtensor/ops/indexing/peers.h"
#include "shardtensor/ops/points/coordinates.h"
#include "shardtensor/planner/routes/row_plan.h"
#include "shardtensor/planner/routes/window_plan.h"
#include "shardtensor/planner/sharding/solver.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

// The points are shared out along the axes that cut space, and replicated along those that cut the
// components.
ShardSpec working_positions_spec(const GridLocator& locator, const ShardTensor& positions) {
  const ShardSpec given = whole_points_spec(positions);
  std::vector<Placement> placements = given.placements();
  for (int axis = 0; axis < std::ssize(placements); ++axis) {
    const Placement& of_grid = locator.grid().placements()[axis];
    if (of_grid.is_shard() && given.mesh().shape()[axis] > 1)
      placements[axis] = of_grid.dim() < locator.dims() ? Shard(0) : Replicate();
  }
  return ShardSpec(given.mesh(), given.layout().with_placements(operation(), placements));
}

ShardSpec point_values_spec(const GridLocator& locator, const ShardSpec& positions) {
  SpecBuilder builder = SpecBuilder(positions).remove(1);
  const Layout& grid = locator.grid().layout();
  for (int dim = locator.dims(); dim < grid.ndim(); ++dim) {
    for (const int axis : cutting_axes(grid, dim))
      builder.placements[axis] = Shard(builder.shape.size());
    builder.shape.push_back(grid.shape()[dim]);
    builder.lengths.push_back(grid.pieces(dim) > 1 ? grid.piece_lengths(dim)
                                                   : std::vector<int64_t>());
  }
  return builder.spec();
}

}  // namespace

GridExchange::GridExchange(GridLocator locator, const ShardTensor& positions, DType dtype)
    : locator_(std::move(locator)),
      positions_(working_positions_spec(locator_, positions)),
      values_(point_values_spec(locator_, positions_)),
      dtype_(dtype) {
  if (!locator_.axes().empty())
    permit_communication([] { return "exchange a layer of the grid, and points beyond that"; });
}

ShardTensor GridExchange::interpolate(const ShardTensor& grid, const ShardTensor& positions,
                                      unsigned derivatives) const {
  const Tensor shard = reshard_if_needed(grid, locator_.grid()).local();
  const ShardTensor points = reshard_if_needed(positions, positions_);
  ShardTensor values = allocate(operation(), values_, dtype_);
  if (!values.mesh().is_member()) return values;
  const GridWindow window = window_around(as_dtype(shard, dtype_));
  exchange_layers(window, /*is_adjoint=*/false);
  transfer(locator_.transfer(GridTransfer::Pass::kInterpolate, derivatives), window, points,
           values.local());
  return values;
}

ShardTensor GridExchange::deposit(const ShardTensor& weights, const ShardTensor& positions,
                                  unsigned derivatives) const {
  const Tensor values = reshard_if_needed(weights, values_).local();
  const ShardTensor points = reshard_if_needed(positions, positions_);
  ShardTensor grid = allocate(operation(), summed_over(locator_.grid(), positions_), dtype_);
  if (!grid.mesh().is_member()) return grid;
  const GridWindow window = window_around(grid.local());
  for (const Tensor& part : window) {
    if (part.defined()) part.fill(0);
  }
  transfer(locator_.transfer(GridTransfer::Pass::kDeposit, derivatives), window, points,
           as_dtype(values, dtype_));
  exchange_layers(window, /*is_adjoint=*/true);
  return grid;
}

// The layers are kept apart from the shard, so that the shard is never copied.
GridWindow GridExchange::window_around(const Tensor& shard) const {
  const Layout& layout = locator_.grid().layout();
  Shape padded = shard.shape();
  for (int dim = 0; dim < locator_.dims(); ++dim) padded[dim] += layout.pieces(dim) > 1 ? 2 : 0;
  GridWindow window = {shard};
  for (int dim = 0; dim < locator_.dims(); ++dim) {
    if (layout.pieces(dim) > 1)
      window[1 + dim] = Tensor::empty(with_extent(padded, dim, 2), dtype_, shard.device());
  }
  return window;
}

void GridExchange::exchange_layers(const GridWindow& window, bool is_adjoint) const {
  if (locator_.axes().empty()) return;
  const Layout& layout = locator_.grid().layout();
  const GridTransfer grid = locator_.transfer({}, 0);
  std::vector<std::vector<Range>> ranges(layout.ndim());
  for (int dim = 0; dim < grid.dims; ++dim) {
    const GridTransfer::Line& line = grid.lines[dim];
    const CutPoints cuts = layout.cut_points(dim);
    for (int64_t piece = 0; piece < cuts.pieces() && line.margin > 0; ++piece) {
      Range range = {cuts[piece] - 1, cuts[piece + 1] + 1};
      if (!line.wraps())
        range = {std::max<int64_t>(range.begin, 0), std::min(range.end, line.extent)};
      ranges[dim].push_back(cuts[piece] < cuts[piece + 1] ? range : Range());
    }
  }
  const MeshState& mesh = locator_.grid().mesh().state();
  const WindowPlan plan = plan_windows(layout, ranges, Periodic(), mesh.coordinate);

  std::vector<Region> arrays = {window[0].region()};
  const Shape origin = locator_.grid().local_box().offset;
  for (const Box& patch : plan.patches) {
    Box box = relative_to(patch, origin);
    int layer = -1;
    for (int dim = 0; dim < grid.dims; ++dim) {
      int64_t& offset = box.offset[dim];
      if (layer < 0 && (offset < 0 || offset >= grid.lines[dim].length)) layer = dim;
      offset = layer == dim ? int64_t{offset >= 0} : offset + grid.lines[dim].margin;
    }
    arrays.push_back(window[1 + layer].region().subregion(box));
  }
  execute(*mesh.members, {.operation = operation(), .dtype = dtype_, .specs = layout.fingerprint()},
          is_adjoint ? plan.exchange.reversed() : plan.exchange, arrays);
}

void GridExchange::transfer(const GridTransfer& description, const GridWindow& window,
                            const ShardTensor& positions, const Tensor& values) const {
  const std::vector<int64_t> strays =
      transfer_at_points(description, window, positions.local(), values);
  const GridLocator::Owners owners = locator_.owners_of(positions, strays);
  if (!owners.are_any_asked) return;

  const Peers peers(positions.mesh(), locator_.axes(), values_.layout().fingerprint());
  RowLists sent = rows_by_peer(owners.peers, peers.size());
  for (int64_t& row : sent.rows) row = strays[row];
  const Starts received = peers.incoming_for(sent.starts);
  const auto buffers_for = [&](const Tensor& rows) {
    return Peers::RowBuffers{room_for_rows(sent.starts.back(), rows, 0),
                             room_for_rows(received.back(), rows, 0)};
  };
  const std::array buffers = {buffers_for(positions.local()), buffers_for(values)};
  const auto& [own_values, visiting_values] = buffers[1];
  const bool deposits = description.pass == GridTransfer::Pass::kDeposit;
  take_rows(buffers[0].outgoing, positions.local(), 0, sent.rows);
  if (deposits) take_rows(own_values, values, 0, sent.rows);
  peers.exchange(std::span(buffers).first(deposits ? 2 : 1), sent.starts, received);
  transfer_at_points(description, window, buffers[0].incoming, visiting_values);
  if (deposits) return;
  peers.exchange(std::array{Peers::RowBuffers{visiting_values, own_values}}, received, sent.starts);
  add_rows(values, own_values, 0, sent.rows);
}

}  // namespace shardtensor::internal
