#include "shardtensor/ops/points/shard_boxes.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace shardtensor::internal {

std::vector<double> ShardBoxes::box_of(const double* points, int64_t count, int64_t dims) {
  std::vector<double> box(dims, HUGE_VAL);
  box.resize(2 * dims, -HUGE_VAL);
  for (int64_t point = 0; point < count; ++point) {
    for (int64_t dim = 0; dim < dims; ++dim) {
      box[dim] = std::min(box[dim], points[point * dims + dim]);
      box[dims + dim] = std::max(box[dims + dim], points[point * dims + dim]);
    }
  }
  return box;
}

ShardBoxes::ShardBoxes(const std::vector<double>& boxes, int64_t dims, std::vector<double> periods)
    : dims_(dims),
      periods_(std::move(periods)),
      first_leaf_(static_cast<int64_t>(std::bit_ceil(boxes.size() / (2 * dims)))) {
  const std::vector<double> inverted = box_of(nullptr, 0, dims);
  for (int64_t node = 0; node < 2 * first_leaf_; ++node)
    nodes_.insert(nodes_.end(), inverted.begin(), inverted.end());
  std::ranges::copy(boxes, &nodes_[first_leaf_ * 2 * dims]);
  for (int64_t node = 2 * first_leaf_ - 1; node > 1; --node) {
    const double* child = &nodes_[node * 2 * dims];
    double* parent = &nodes_[node / 2 * 2 * dims];
    for (int64_t dim = 0; dim < dims; ++dim) {
      parent[dim] = std::min(parent[dim], child[dim]);
      parent[dims + dim] = std::max(parent[dims + dim], child[dims + dim]);
    }
  }
}

// This rounds as `squared_distance` does, so it never exceeds that of a point in the box. It is
// infinite for an empty box.
double ShardBoxes::squared_gap(const double* query, int64_t node) const {
  const double* low = &nodes_[node * 2 * dims_];
  const double* high = low + dims_;
  if (low[0] > high[0]) return HUGE_VAL;
  double sum = 0;
  for (int64_t dim = 0; dim < dims_; ++dim) {
    double gap = std::max({low[dim] - query[dim], query[dim] - high[dim], 0.0});
    if (!periods_.empty())
      gap = std::min(gap, periods_[dim] - std::max(high[dim] - query[dim], query[dim] - low[dim]));
    sum += gap * gap;
  }
  return sum;
}

// Calls `fn(shard, gap)` on the shards below `node`, the nearer first. `fn` may lower the bound.
template <typename Fn>
void ShardBoxes::visit(const double* query, int64_t node, double gap, const double& bound,
                       const Fn& fn) const {
  if (gap > bound || std::isinf(gap)) return;
  if (node >= first_leaf_) return fn(node - first_leaf_, gap);
  const double gaps[] = {squared_gap(query, 2 * node), squared_gap(query, 2 * node + 1)};
  const int nearer = gaps[1] < gaps[0] ? 1 : 0;
  for (const int child : {nearer, 1 - nearer})
    visit(query, 2 * node + child, gaps[child], bound, fn);
}

int64_t ShardBoxes::nearest(const double* query, double bound, int64_t preferred) const {
  int64_t best = -1;
  const auto take = [&](int64_t shard, double gap) {
    best = shard;
    bound = std::nextafter(gap, -1);
  };
  visit(query, first_leaf_ + preferred, squared_gap(query, first_leaf_ + preferred), bound, take);
  visit(query, 1, 0, bound, take);
  return best;
}

void ShardBoxes::for_each_within(const double* query, double bound,
                                 absl::FunctionRef<void(int64_t)> fn) const {
  visit(query, 1, 0, bound, [&](int64_t shard, double /*gap*/) { fn(shard); });
}

}  // namespace shardtensor::internal
