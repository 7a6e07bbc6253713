#include "shardtensor/core/window_fetcher.h"

#include <algorithm>

#include "shardtensor/base/strided/assignments.h"
#include "shardtensor/base/strided/combine.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/thread_context.h"
#include "shardtensor/collectives/executor/executor.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/tiles.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kCpuTileBytes = 1 << 21;
constexpr int64_t kGpuTileBytes = 1 << 28;
// A tile's last dimension should be this much longer than the others. Whole rows come from memory
// twice as fast as pieces of them.
constexpr int64_t kRowPreference = 256;

bool contains(const Box& outer, const Box& inner) { return intersect(outer, inner) == inner; }

// Returns some `cells` of a tensor that holds the box `all`.
Region within(const Tensor& tensor, const Box& all, const Box& cells) {
  return tensor.region().subregion(relative_to(cells, all.offset));
}

void for_each_box_around(const Box& outer, const Box& inner,
                         absl::FunctionRef<void(const Box&)> fn) {
  if (outer.empty()) return;
  inner.empty() ? fn(outer) : for_each_shell(outer, inner, fn);
}

}  // namespace

WindowFetcher::FetchedWindow::FetchedWindow(const WindowFetcher& windows, const Tensor& part)
    : windows_(windows), part_(part) {
  for (const Box& positions : windows.plan_.patches)
    patches_.push_back(Tensor::empty(positions.shape, part.dtype(), part.device()));
}

// Calls `fn(ours, others)` on the two regions of each patch's share in `positions`.
template <typename Fn>
void WindowFetcher::FetchedWindow::for_each_overlap(const Box& positions, const Tensor& other,
                                                    Fn fn) const {
  for (size_t index = 0; index < patches_.size(); ++index) {
    const Box& patch = windows_.plan_.patches[index];
    const Box overlap = intersect(patch, positions);
    if (!overlap.empty())
      fn(within(patches_[index], patch, overlap), within(other, positions, overlap));
  }
}

Tensor WindowFetcher::FetchedWindow::read(const Box& positions) const {
  if (contains(windows_.own_, positions))
    return part_.slice(relative_to(positions, windows_.own_.offset));
  Tensor tile = Tensor::empty(positions.shape, part_.dtype(), part_.device());
  Assignments writes;
  if (windows_.edge_.kind == Edge::Kind::kConstant) {
    const Scalar value = windows_.edge_.value.to(tile.dtype(), operation());
    for_each_box_around(
        positions, intersect(positions, whole(windows_.input_.shape())),
        [&](const Box& beyond) { writes.fill(within(tile, positions, beyond), value); });
  }
  if (const Box own = intersect(positions, windows_.own_); !own.empty())
    writes.assign(within(tile, positions, own), within(part_, windows_.own_, own));
  for_each_overlap(positions, tile,
                   [&](const Region& ours, const Region& others) { writes.assign(others, ours); });
  writes.finish();
  return tile;
}

// The part starts unset, which saves two passes over memory.
void WindowFetcher::FetchedWindow::add(const Tile& tile, const Tensor& terms) const {
  const Box positions = windows_.positions_for(tile.global);
  const auto ours = [&](const Box& cells) { return within(part_, windows_.own_, cells); };
  const auto theirs = [&](const Box& cells) { return within(terms, positions, cells); };
  const Box home = windows_.home_of(tile.global);
  const Box fresh = intersect(home, positions);
  const Scalar zero = identity(ReduceOp::kSum, part_.dtype());
  Assignments sums;
  for_each_box_around(home, fresh, [&](const Box& unused) { sums.fill(ours(unused), zero); });
  if (!fresh.empty())
    store_tile(part_, relative_to(fresh, windows_.own_.offset),
               terms.slice(relative_to(fresh, positions.offset)));
  for_each_box_around(intersect(windows_.own_, positions), fresh, [&](const Box& earlier) {
    sums.assign(ours(earlier), theirs(earlier), ReduceOp::kSum);
  });
  for_each_overlap(positions, terms, [&](const Region& patch, const Region& others) {
    sums.assign(patch, others, ReduceOp::kSum);
  });
  sums.finish();
}

void WindowFetcher::FetchedWindow::exchange(bool is_adjoint) const {
  const CommPlan& plan = windows_.plan_.exchange;
  const MeshState& mesh = windows_.input_.mesh().state();
  if (!mesh.coordinate) return;
  std::vector<Region> arrays = {part_.region()};
  for (const Tensor& patch : patches_) arrays.push_back(patch.region());
  const Signature signature = {.operation = operation(),
                               .dtype = part_.dtype(),
                               .specs = Fingerprint(windows_.input_.layout().fingerprint())
                                            .add(windows_.result_.layout().fingerprint())};
  const auto describe = [&] {
    return absl::StrFormat("windows of %s for a result of shape %s", to_string(windows_.input_),
                           to_string(windows_.result_.shape()));
  };
  if (is_adjoint) return execute(*mesh.members, signature, plan.reversed(), arrays, describe);
  execute(*mesh.members, signature, plan, arrays, describe);
}

WindowFetcher::WindowFetcher(ShardSpec input, ShardSpec result,
                             std::vector<ReceptiveField> receptive_fields, Edge edge)
    : input_(std::move(input)),
      result_(std::move(result)),
      receptive_fields_(std::move(receptive_fields)),
      edge_(std::move(edge)),
      own_(input_.local_box()) {
  if (result_.shape().numel() == 0) return;
  std::vector<std::vector<Range>> ranges(receptive_fields_.size());
  for (int dim = 0; dim < std::ssize(receptive_fields_); ++dim) {
    if (!receptive_fields_[dim].positions_for) continue;
    const CutPoints points = result_.layout().cut_points(dim);
    for (int64_t piece = 0; piece < points.pieces(); ++piece) {
      const Range results = {points[piece], points[piece + 1]};
      ranges[dim].push_back(results.length() > 0 ? receptive_fields_[dim].positions_for(results)
                                                 : Range());
    }
  }
  plan_ = plan_windows(input_.layout(), ranges, edge_, input_.mesh().state().coordinate);
  if (!plan_.exchange.is_local) permit_communication([] { return "exchange halos"; });
}

WindowFetcher::FetchedWindow WindowFetcher::fetch(const Tensor& part) const {
  FetchedWindow cells(*this, part);
  cells.exchange(/*is_adjoint=*/false);
  return cells;
}

Tensor WindowFetcher::sum(DType dtype, absl::FunctionRef<void(const FetchedWindow&)> fn) const {
  Tensor part = allocate(operation(), input_, dtype).local();
  if (result_.local_box().empty()) part.fill(0);
  const FetchedWindow sums(*this, part);
  for (const Tensor& patch : sums.patches_) patch.fill(0);
  fn(sums);
  sums.exchange(/*is_adjoint=*/true);
  return part;
}

Box WindowFetcher::positions_for(const Box& results) const {
  Box positions = results;
  for (int dim = 0; dim < std::ssize(receptive_fields_); ++dim) {
    const ReceptiveField& receptive_field = receptive_fields_[dim];
    Range range = range_of(receptive_field.is_whole_piece ? own_ : results, dim);
    if (receptive_field.positions_for) range = receptive_field.positions_for(range);
    positions.offset[dim] = range.begin;
    positions.shape[dim] = range.length();
  }
  return positions;
}

// A tile's *home* is the box of the input's shard that it is the first to write. The homes make up
// the shard, and no tile reaches into that of a later one.
Box WindowFetcher::home_of(const Box& results) const {
  const Box all = result_.local_box();
  Box home = own_;
  for (int dim = 0; dim < std::ssize(receptive_fields_); ++dim) {
    const ReceptiveField& receptive_field = receptive_fields_[dim];
    if (receptive_field.is_whole_piece) continue;
    const Range cells = range_of(own_, dim);
    const auto [first, last] = range_of(all, dim);
    const auto border_at = [&](int64_t result) {
      if (result == first || result == last) return result == first ? cells.begin : cells.end;
      if (!receptive_field.positions_for) return result;
      return std::clamp(receptive_field.positions_for({first, result}).end, cells.begin, cells.end);
    };
    home.offset[dim] = border_at(results.offset[dim]);
    home.shape[dim] = border_at(range_of(results, dim).end) - home.offset[dim];
  }
  return home;
}

// Leading dimensions, such as the batch, are cut first. Of the others, it is the one along which
// the overlap between tiles matters least.
Shape WindowFetcher::tile_shape(int64_t most) const {
  const Box results = result_.local_box();
  const Shape overlaps = positions_for({results.offset, Shape::filled(own_.shape.size(), 1)}).shape;
  Shape tile = results.shape;
  for (int dim = 0; dim < tile.size(); ++dim)
    tile[dim] = std::min(tile[dim], receptive_fields_[dim].longest);
  while (true) {
    int64_t indices = 1;
    int best = -1;
    double best_room = 0;
    bool is_leading = true;
    for (int dim = 0; dim < tile.size(); ++dim) {
      is_leading = is_leading && !receptive_fields_[dim].positions_for;
      if (receptive_fields_[dim].is_whole_piece || tile[dim] == 1) continue;
      indices *= tile[dim];
      const int64_t cost =
          std::max<int64_t>(overlaps[dim], 1) * (dim + 1 == tile.size() ? kRowPreference : 1);
      const double room =
          is_leading ? INFINITY : static_cast<double>(tile[dim]) / static_cast<double>(cost);
      if (room > best_room) std::tie(best, best_room) = std::pair(dim, room);
    }
    if (indices <= most) return tile;
    tile[best] = ceil_div(tile[best], 2);
  }
}

void WindowFetcher::for_each_tile(int64_t bytes, int64_t least,
                                  absl::FunctionRef<void(const Tile&)> fn) const {
  const Box results = result_.local_box();
  if (results.empty()) return;
  const int64_t budget =
      result_.mesh().device().is_cpu() ? kCpuTileBytes * kernel_threads() : kGpuTileBytes;
  const int64_t most = std::max<int64_t>({budget / std::max<int64_t>(bytes, 1), least, 1});
  for_each_tile_of(results, tile_shape(std::min(most, thread_context.tile_limit)),
                   [&](const Box& global) {
                     fn({relative_to(global, results.offset), global, positions_for(global)});
                   });
}

void store_tile(const Tensor& part, const Box& box, const Tensor& values) {
  copy(part.region().subregion(box), values.region(),
       stores_for(part.numel() * item_size(part.dtype()), OutputSource::kComputed));
}

}  // namespace shardtensor::internal
