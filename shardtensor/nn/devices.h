#pragma once

#include <concepts>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardtensor/mesh/device_mesh.h"

namespace shardtensor {
namespace internal {
struct ReplicaGrid;
}  // namespace internal

namespace nn {

/// Says where the replicas of a module are. A *device* is a world rank. A list of devices becomes
/// meshes with the backend and options of the module's first tensor.
class Devices {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  /// Takes one device for each replica, in any order: `{1, 2, 3, 0}`.
  template <std::integral T>
  Devices(std::initializer_list<T> ranks) : Devices(std::vector<int>(ranks.begin(), ranks.end())) {}
  Devices(const std::vector<int>& ranks) : is_flat_(true) {
    for (const int rank : ranks) replicas_.push_back({rank});
  }
  /// Takes several devices for each replica: `{{0, 1}, {2, 3}}`. A tensor on `devices[0][j]` goes
  /// to each `devices[i][j]`.
  Devices(std::initializer_list<std::vector<int>> replicas) : replicas_(replicas) {}
  Devices(std::vector<std::vector<int>> replicas) : replicas_(std::move(replicas)) {}
  /// Puts one replica at each position along an axis, by default the first.
  Devices(DeviceMesh mesh, std::string data_axis = {})
      : mesh_(std::move(mesh)), data_axis_(std::move(data_axis)) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend struct internal::ReplicaGrid;

  std::vector<std::vector<int>> replicas_;
  bool is_flat_ = false;
  std::optional<DeviceMesh> mesh_;
  std::string data_axis_;
};

}  // namespace nn
}  // namespace shardtensor
