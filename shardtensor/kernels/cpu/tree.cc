// The CPU searches for neighbours with nanoflann's k-d tree.

#include <algorithm>
#include <bit>
#include <limits>
#include <memory>
#include <nanoflann.hpp>
#include <numeric>

#include "shardtensor/base/memory/out_of_memory.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/portable/search_item.h"

namespace shardtensor::internal::cpu {
namespace {

constexpr size_t kPointsPerLeaf = 16;
constexpr int64_t kTreeBytesPerPoint = 32;
constexpr int64_t kQueriesPerTask = 1024;
// One query costs about as much as this many elements of an elementwise kernel.
constexpr int64_t kSearchCost = 1024;

// Orders the rows along a Z-curve through their first three coordinates, with about eight to a
// cell. Building and searching in that order keeps a million points in cache. With `joins_equals`,
// equal rows follow each other, in their original order.
std::vector<int64_t> spatial_order(const double* rows, int64_t count, int64_t width, int64_t dims,
                                   bool joins_equals = false) {
  dims = std::min<int64_t>(dims, 3);
  const int64_t bits =
      std::min<int64_t>(std::bit_width(static_cast<uint64_t>(count / 8)), 21) / dims;
  std::vector<uint32_t> cells(count);
  for (int64_t dim = 0; dim < dims && bits > 0; ++dim) {
    double low = rows[dim];
    double high = low;
    for (int64_t row = 0; row < count; ++row) {
      low = std::min(low, rows[row * width + dim]);
      high = std::max(high, rows[row * width + dim]);
    }
    for (int64_t row = 0; row < count && low < high; ++row) {
      const auto place =
          static_cast<uint32_t>((rows[row * width + dim] - low) / (high - low) * ((1 << bits) - 1));
      for (int64_t bit = 0; bit < bits; ++bit)
        cells[row] |= (place >> bit & 1) << (bit * dims + dim);
    }
  }
  std::vector<int64_t> next((1 << (bits * dims)) + 1);
  for (const uint32_t cell : cells) ++next[cell + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<int64_t> order(count);
  for (int64_t row = 0; row < count; ++row) order[next[cells[row]]++] = row;
  const auto is_before = [&](int64_t a, int64_t b) {
    const auto [ours, theirs] =
        std::mismatch(rows + a * width, rows + (a + 1) * width, rows + b * width);
    return ours == rows + (a + 1) * width ? a < b : *ours < *theirs;
  };
  for (size_t cell = 0; joins_equals && cell + 1 < next.size(); ++cell)
    std::sort(order.begin() + (cell == 0 ? 0 : next[cell - 1]), order.begin() + next[cell],
              is_before);
  return order;
}

// This struct presents the points as nanoflann wants them. Points that coincide, as padding does,
// are merged, since a search would otherwise visit them all.
struct PointSet {
  PointSet(const Tensor& points, int64_t first_index)
      : dims(points.shape()[1]),
        indices(spatial_order(points.elements<double>(), points.shape()[0], dims, dims,
                              /*joins_equals=*/true)) {
    const double* given = points.elements<double>();
    coordinates.reserve(points.numel());
    for (int64_t at = 0; at < std::ssize(indices); ++at) {
      const double* row = given + indices[at] * dims;
      indices[at] += first_index;
      if (at > 0 && std::equal(row, row + dims, coordinates.end() - dims)) continue;
      coordinates.insert(coordinates.end(), row, row + dims);
      starts.push_back(at);
    }
    starts.push_back(std::ssize(indices));
    // nanoflann prints a message if it cannot get the memory for its nodes.
    require_addresses(std::ssize(starts) * kTreeBytesPerPoint + (1 << 20), "a k-d tree");
  }

  size_t kdtree_get_point_count() const { return starts.size() - 1; }
  double kdtree_get_pt(size_t point, size_t dim) const { return coordinates[point * dims + dim]; }
  template <typename Bounds>
  bool kdtree_get_bbox(Bounds& /*bounds*/) const {
    return false;
  }

  int64_t dims;
  std::vector<int64_t> indices;
  std::vector<int64_t> starts;  // Each merged point's indices start here in `indices`.
  std::vector<double> coordinates;
};

// This class collects one query's nearest neighbours. They form a heap once there are `most` of
// them.
class Nearest {
 public:
  using DistanceType = double;

  Nearest(const PointSet& points, const double* query, int64_t most, std::vector<Neighbor>& heap)
      : points_(points), query_(query), most_(most), heap_(heap) {
    heap_.clear();
    set_bound(query[points.dims]);
  }

  // NOLINTBEGIN(readability-identifier-naming): nanoflann's names.
  bool addPoint(double /*squared*/, size_t point) {
    const double squared =
        squared_distance(query_, &points_.coordinates[point * points_.dims], points_.dims);
    if (squared > query_[points_.dims] || (full() && squared > heap_.front().squared)) return true;
    int64_t at = points_.starts[point];
    while (at < points_.starts[point + 1] && admit({squared, points_.indices[at]})) ++at;
    return true;
  }
  double worstDist() const { return bound_; }
  // NOLINTEND(readability-identifier-naming)
  bool full() const { return std::ssize(heap_) == most_; }
  void sort() { std::sort(heap_.begin(), heap_.end()); }

 private:
  bool admit(const Neighbor& next) {
    if (full() && !(next < heap_.front())) return false;
    if (full()) {
      std::pop_heap(heap_.begin(), heap_.end());
      heap_.back() = next;
      std::push_heap(heap_.begin(), heap_.end());
    } else {
      heap_.push_back(next);
      if (full()) std::make_heap(heap_.begin(), heap_.end());
    }
    if (full()) set_bound(heap_.front().squared);
    return true;
  }

  // The bound is widened a little, since the tree leaves out points at the bound itself, and rounds
  // its own bounds either way.
  void set_bound(double squared) {
    bound_ = squared * (1 + 1e-9) + std::numeric_limits<double>::min();
  }

  const PointSet& points_;
  const double* query_;
  int64_t most_;
  std::vector<Neighbor>& heap_;
  double bound_ = 0;
};

// A tree with `kDims` of -1 handles any number of dimensions.
template <int kDims>
class Tree {
 public:
  Tree(const Tensor& points, int64_t first_index)
      : points_(points, first_index),
        index_(static_cast<int>(points_.dims), points_, {kPointsPerLeaf}) {}

  NeighborLists search(std::span<const double> queries, int64_t most) const {
    const int64_t width = points_.dims + 1;
    const int64_t count = std::ssize(queries) / width;
    const std::vector<int64_t> order = spatial_order(queries.data(), count, width, points_.dims);
    std::vector<NeighborLists> tasks(ceil_div(count, kQueriesPerTask));
    parallel_for(std::ssize(tasks), count * kSearchCost, [&](int64_t begin, int64_t end) {
      std::vector<Neighbor> heap;
      for (int64_t at = begin * kQueriesPerTask; at < std::min(end * kQueriesPerTask, count); ++at)
        search_one(&queries[order[at] * width], most, heap, tasks[at / kQueriesPerTask]);
    });

    const auto found_at = [&](int64_t at) {
      return tasks[at / kQueriesPerTask].of(at % kQueriesPerTask);
    };
    NeighborLists all = {std::vector<int64_t>(count + 1), {}};
    for (int64_t at = 0; at < count; ++at) all.starts[order[at] + 1] = std::ssize(found_at(at));
    std::partial_sum(all.starts.begin(), all.starts.end(), all.starts.begin());
    all.neighbors.resize(all.starts.back());
    for (int64_t at = 0; at < count; ++at)
      std::ranges::copy(found_at(at), all.neighbors.begin() + all.starts[order[at]]);
    return all;
  }

 private:
  void search_one(const double* query, int64_t most, std::vector<Neighbor>& heap,
                  NeighborLists& found) const {
    Nearest nearest(points_, query, most, heap);
    index_.findNeighbors(nearest, query, {});
    nearest.sort();
    found.neighbors.insert(found.neighbors.end(), heap.begin(), heap.end());
    found.starts.push_back(std::ssize(found.neighbors));
  }

  using Metric = nanoflann::L2_Simple_Adaptor<double, PointSet, double, size_t>;

  PointSet points_;
  nanoflann::KDTreeSingleIndexAdaptor<Metric, PointSet, kDims, size_t> index_;
};

template <int kDims>
PointSearch search_through(const Tensor& points, int64_t first_index) {
  return [tree = std::make_shared<const Tree<kDims>>(points, first_index)](
             std::span<const double> queries, int64_t most) { return tree->search(queries, most); };
}

}  // namespace

PointSearch search_among(const Tensor& points, int64_t first_index) {
  return (points.shape()[1] == 3 ? search_through<3> : search_through<-1>)(points, first_index);
}

}  // namespace shardtensor::internal::cpu
