#include "shardtensor/mesh/topology.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "shardtensor/base/util/hash.h"

namespace shardtensor::internal {

MeshTopology::MeshTopology(const Shape& shape, std::vector<int> ranks) {
  std::vector<int> indices(ranks.size());
  std::iota(indices.begin(), indices.end(), 0);
  if (ranks == indices) ranks = indices = {};
  std::ranges::sort(indices, {}, [&](int index) { return ranks[index]; });
  const uint64_t hash = Hash().add_all(shape).add_all(ranks).value();
  data_ = std::make_shared<const Data>(
      Data{shape, compact_strides(shape), std::move(ranks), std::move(indices), hash});
}

Coordinate MeshTopology::coordinate_at(int index) const {
  Coordinate coordinate = shape();
  for (int axis = 0; axis < axes(); ++axis) {
    coordinate[axis] = index / data_->strides[axis] % shape()[axis];
  }
  return coordinate;
}

std::optional<Coordinate> MeshTopology::coordinate_of(int rank) const {
  if (data_->ranks.empty()) {
    return rank >= 0 && rank < size() ? std::optional(coordinate_at(rank)) : std::nullopt;
  }
  const std::vector<int>& indices = data_->indices_by_rank;
  const auto found =
      std::ranges::lower_bound(indices, rank, {}, [this](int index) { return rank_at(index); });
  if (found == indices.end() || rank_at(*found) != rank) return std::nullopt;
  return coordinate_at(*found);
}

std::vector<int> MeshTopology::ranks() const {
  std::vector<int> all(size());
  for (int index = 0; index < size(); ++index) all[index] = rank_at(index);
  return all;
}

MeshTopology MeshTopology::section(const std::vector<int>& axes, Coordinate coordinate) const {
  Shape lengths;
  for (const int axis : axes) lengths.push_back(shape()[axis]);
  std::vector<int> members;
  Coordinate within = Shape::filled(lengths.size(), 0);
  do {
    for (int axis = 0; axis < lengths.size(); ++axis) coordinate[axes[axis]] = within[axis];
    members.push_back(rank_at(coordinate));
  } while (advance(within, lengths));
  return MeshTopology(lengths, std::move(members));
}

std::string grid_text(const Shape& shape) { return absl::StrJoin(shape, "x"); }

}  // namespace shardtensor::internal
