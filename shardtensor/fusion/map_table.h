#pragma once

#include <deque>
#include <map>
#include <unordered_map>
#include <utility>

#include "shardtensor/planner/routes/index_map.h"

namespace shardtensor::internal {

/// Numbers index maps, so that reads which reach the same elements by different ways are one read.
class MapTable {
 public:
  const IndexMap& operator[](int id) const { return maps_[id]; }

  int identity(const Shape& shape) { return id_of(IndexMap::identity(shape)); }

  /// Returns the map that applies `first` and then `second`, which has to outlive the table.
  int then(int first, const IndexMap& second) {
    const auto [entry, is_new] = compositions_.try_emplace({first, &second});
    if (is_new) entry->second = id_of(maps_[first].then(second));
    return entry->second;
  }

  /// Returns a map that has the same indices as `map` and reads nothing. Maps with equal indices
  /// get the same one.
  int id_of_indices(int map) {
    IndexMap indices = {{}, {}, maps_[map].is_empty};
    for (const IndexMap::Dim& dim : maps_[map].dims) {
      auto& runs = indices.dims.emplace_back().runs;
      for (const IndexRun& run : dim.runs) {
        if (runs.empty() || runs.back().end != run.begin)
          runs.push_back({run.begin, run.end, 0, 0});
        runs.back().end = run.end;
      }
    }
    return id_of(std::move(indices));
  }

 private:
  int id_of(IndexMap map) {
    const auto [entry, is_new] = ids_.try_emplace(map.hash(), static_cast<int>(maps_.size()));
    if (is_new) maps_.push_back(std::move(map));
    return entry->second;
  }

  std::deque<IndexMap> maps_;
  std::unordered_map<uint64_t, int> ids_;
  std::map<std::pair<int, const IndexMap*>, int> compositions_;
};

}  // namespace shardtensor::internal
