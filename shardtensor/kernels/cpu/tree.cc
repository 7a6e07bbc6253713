// The CPU searches for neighbours with a k-d tree, which is nanoflann's if the build has that.

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>
#include <utility>

#include "shardtensor/base/memory/out_of_memory.h"
#include "shardtensor/build_options.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/spatial_order.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/portable/search_item.h"

#if SHARDTENSOR_WITH_NANOFLANN
#include <nanoflann.hpp>
#endif

namespace shardtensor::internal::cpu {
namespace {

constexpr size_t kPointsPerLeaf = 16;
constexpr int64_t kTreeBytesPerPoint = 32;
constexpr int64_t kQueriesPerTask = 1024;
// One query costs about as much as this many elements of an elementwise kernel.
constexpr int64_t kSearchCost = 1024;

// This struct presents the points as nanoflann wants them. Points that coincide, as padding does,
// are merged, since a search would otherwise visit them all.
struct PointSet {
  PointSet(const Tensor& points, std::vector<double> its_periods)
      : dims(points.shape()[1]),
        periods(std::move(its_periods)),
        indices(spatial_order(points.elements<double>(), points.shape()[0], dims, dims,
                              /*joins_equals=*/true)) {
    const double* given = points.elements<double>();
    coordinates.reserve(points.numel());
    for (int64_t at = 0; at < std::ssize(indices); ++at) {
      const double* row = given + indices[at] * dims;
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
  std::vector<double> periods;
  std::vector<int64_t> indices;
  std::vector<int64_t> starts;  // Each merged point's indices start here in `indices`.
  std::vector<double> coordinates;
};

// This class collects one query's nearest neighbours. They form a heap once there are `most` of
// them. In a periodic box, the tree is searched from several images of the query, and a point is
// taken only from the image that is nearest to it.
class Nearest {
 public:
  using DistanceType = double;

  Nearest(const PointSet& points, const double* query, int64_t most, std::vector<Neighbor>& heap)
      : points_(points), query_(query), most_(most), heap_(heap) {
    heap_.clear();
    set_bound(query[points.dims]);
  }

  // Says that the next searches are from `image`, whose coordinates may have rounded by `slack`.
  void use_image(const double* image, double slack) {
    image_ = image;
    slack_ = slack;
    set_bound(full() ? heap_.front().squared : query_[points_.dims]);
  }

  // NOLINTBEGIN(readability-identifier-naming): nanoflann's names.
  bool addPoint(double /*squared*/, size_t point) {
    const double* row = &points_.coordinates[point * points_.dims];
    const double* periods = image_ != nullptr ? points_.periods.data() : nullptr;
    for (int64_t dim = 0; periods != nullptr && dim < points_.dims; ++dim) {
      if (is_nearer_across(query_[dim], row[dim], periods[dim]) != (image_[dim] != query_[dim]))
        return true;
    }
    const double squared = squared_distance(query_, row, points_.dims, periods);
    if (squared > query_[points_.dims] || (full() && squared > heap_.front().squared)) return true;
    int64_t at = points_.starts[point];
    while (at < points_.starts[point + 1] && admit({squared, points_.indices[at]})) ++at;
    return true;
  }
  double worstDist() const { return bound_; }
  // NOLINTEND(readability-identifier-naming)
  bool full() const { return std::ssize(heap_) == most_; }
  // Newer releases of nanoflann call this after each search, but the next image needs the heap.
  void sort() {}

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
    if (slack_ > 0) squared = (std::sqrt(squared) + slack_) * (std::sqrt(squared) + slack_);
    bound_ = squared * (1 + 1e-9) + std::numeric_limits<double>::min();
  }

  const PointSet& points_;
  const double* query_;
  int64_t most_;
  std::vector<Neighbor>& heap_;
  const double* image_ = nullptr;
  double slack_ = 0;
  double bound_ = 0;
};

// An index offers `nearest` every point that may be within its bound of `query`. With `kDims` of
// -1, it handles any number of dimensions.
#if SHARDTENSOR_WITH_NANOFLANN
template <int kDims>
class PointIndex {
 public:
  explicit PointIndex(const PointSet& points)
      : tree_(static_cast<int>(points.dims), points, {kPointsPerLeaf}) {}

  void search(Nearest& nearest, const double* query) const {
    tree_.findNeighbors(nearest, query, {});
  }

 private:
  using Metric = nanoflann::L2_Simple_Adaptor<double, PointSet, double, size_t>;

  nanoflann::KDTreeSingleIndexAdaptor<Metric, PointSet, kDims, size_t> tree_;
};
#else
// Each range of `order_` is a node, whose middle point splits it along its widest dimension.
template <int kDims>
class PointIndex {
 public:
  explicit PointIndex(const PointSet& points)
      : points_(points), order_(points.kdtree_get_point_count()), split_dims_(order_.size()) {
    std::iota(order_.begin(), order_.end(), 0);
    split(0, order_.size());
  }

  void search(Nearest& nearest, const double* query) const {
    std::vector<double> gaps(points_.dims);
    visit(nearest, query, gaps, 0, order_.size());
  }

 private:
  auto coordinate_along(int64_t dim) const {
    return [this, dim](size_t point) { return points_.kdtree_get_pt(point, dim); };
  }

  void split(size_t begin, size_t end) {
    if (end - begin <= kPointsPerLeaf) return;
    const std::span node(&order_[begin], end - begin);
    const size_t middle = std::midpoint(begin, end);
    double widest = 0;
    for (int64_t dim = 0; dim < points_.dims; ++dim) {
      const auto coordinate = coordinate_along(dim);
      const auto [low, high] = std::ranges::minmax(node, {}, coordinate);
      if (coordinate(high) - coordinate(low) <= widest) continue;
      widest = coordinate(high) - coordinate(low);
      split_dims_[middle] = dim;
    }
    std::ranges::nth_element(node, node.begin() + (middle - begin), {},
                             coordinate_along(split_dims_[middle]));
    split(begin, middle);
    split(middle + 1, end);
  }

  // `gaps` holds the distance of the query from the node's box along each dimension.
  void visit(Nearest& nearest, const double* query, std::vector<double>& gaps, size_t begin,
             size_t end) const {
    if (std::inner_product(gaps.begin(), gaps.end(), gaps.begin(), 0.0) > nearest.worstDist())
      return;
    if (end - begin <= kPointsPerLeaf) {
      for (size_t at = begin; at < end; ++at) nearest.addPoint(0, order_[at]);
      return;
    }
    const size_t middle = std::midpoint(begin, end);
    const int64_t dim = split_dims_[middle];
    const double gap = query[dim] - points_.kdtree_get_pt(order_[middle], dim);
    visit(nearest, query, gaps, gap < 0 ? begin : middle + 1, gap < 0 ? middle : end);
    nearest.addPoint(0, order_[middle]);
    const double outer_gap = std::exchange(gaps[dim], gap);
    visit(nearest, query, gaps, gap < 0 ? middle + 1 : begin, gap < 0 ? end : middle);
    gaps[dim] = outer_gap;
  }

  const PointSet& points_;
  std::vector<size_t> order_;
  std::vector<int64_t> split_dims_;
};
#endif

template <int kDims>
class Tree {
 public:
  Tree(const Tensor& points, const std::vector<double>& periods)
      : points_(points, periods), index_(points_) {}

  NeighborLists search(std::span<const double> queries, int64_t most) const {
    const int64_t width = points_.dims + 1;
    const int64_t count = std::ssize(queries) / width;
    const std::vector<int64_t> order = spatial_order(queries.data(), count, width, points_.dims);
    std::vector<NeighborLists> tasks(ceil_div(count, kQueriesPerTask));
    parallel_for(std::ssize(tasks), count * kSearchCost, [&](int64_t begin, int64_t end) {
      std::vector<Neighbor> heap;
      std::vector<double> image;
      for (int64_t at = begin * kQueriesPerTask; at < std::min(end * kQueriesPerTask, count); ++at)
        search_one(&queries[order[at] * width], most, heap, image, tasks[at / kQueriesPerTask]);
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
                  std::vector<double>& image, NeighborLists& found) const {
    Nearest nearest(points_, query, most, heap);
    if (points_.periods.empty()) {
      index_.search(nearest, query);
    } else {
      image.assign(query, query + points_.dims);
      search_images(nearest, image, 0, 0, 0);
    }
    std::sort(heap.begin(), heap.end());
    found.neighbors.insert(found.neighbors.end(), heap.begin(), heap.end());
    found.starts.push_back(std::ssize(found.neighbors));
  }

  // Searches from `image`, and then from its shifts along the dimensions from `first_dim` on.
  // `squared_gap` is the squared distance of `image` from the box.
  void search_images(Nearest& nearest, std::vector<double>& image, int64_t first_dim,
                     double squared_gap, double slack) const {
    nearest.use_image(image.data(), slack);
    index_.search(nearest, image.data());
    for (int64_t dim = first_dim; dim < points_.dims; ++dim) {
      const double period = points_.periods[dim];
      const double inside = image[dim];
      const double gap = std::min(inside, period - inside);
      const double rounding = slack + 4 * std::numeric_limits<double>::epsilon() * period;
      if (std::isinf(period)) continue;
      nearest.use_image(image.data(), rounding);
      if (squared_gap + gap * gap > nearest.worstDist()) continue;
      image[dim] += inside < period / 2 ? period : -period;
      search_images(nearest, image, dim + 1, squared_gap + gap * gap, rounding);
      image[dim] = inside;
    }
  }

  PointSet points_;
  PointIndex<kDims> index_;
};

template <int kDims>
PointSearch search_through(const Tensor& points, const std::vector<double>& periods) {
  return [tree = std::make_shared<const Tree<kDims>>(points, periods)](
             std::span<const double> queries, int64_t most) { return tree->search(queries, most); };
}

}  // namespace

PointSearch search_among(const Tensor& points, const std::vector<double>& periods) {
  return (points.shape()[1] == 3 ? search_through<3> : search_through<-1>)(points, periods);
}

}  // namespace shardtensor::internal::cpu
