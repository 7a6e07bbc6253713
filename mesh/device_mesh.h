#pragma once

#include <chrono>
#include <initializer_list>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardtensor/base/device.h"
#include "shardtensor/base/shape.h"
#include "shardtensor/collectives/backend.h"
#include "shardtensor/collectives/world.h"

namespace shardtensor {

namespace internal {
struct MeshState;
}  // namespace internal

struct MeshOptions {
  /// The names of the axes: one for each, or none at all.
  std::vector<std::string> names = {};
  /// The default is MPI in a job that was started through MPI, and Gloo in any other. It is also
  /// Gloo if any rank names an interface for Gloo, here or in GLOO_SOCKET_IFNAME. In a build
  /// without Gloo it is always MPI. It is never NCCL.
  Backend backend = kAutoBackend;
  /// The longest wait for another rank. SHARDTENSOR_TIMEOUT, in seconds, overrides it.
  std::chrono::duration<double> timeout = kDefaultTimeout;
  /// The interface for Gloo to use, such as "ib0", instead of the one in GLOO_SOCKET_IFNAME. Ranks
  /// may name different ones.
  std::string network_interface = {};
  /// This rank's GPU on an NCCL mesh. The default is the rank's index among the world's ranks on
  /// its host, or the only GPU that it sees.
  std::optional<int> gpu = {};
};

/// A grid of ranks, and the backend that connects them. Copies are cheap and share the mesh.
///
/// Every rank of the world constructs every mesh, in the same order and with the same arguments,
/// even a mesh that leaves it out. If the arguments are bad, or differ, every rank throws.
class DeviceMesh {
 public:
  /// Makes a mesh of the ranks 0, 1, 2 and so on, in row-major order. It may be smaller than the
  /// world. One axis may have the length -1, which stands for the length that makes the mesh cover
  /// the world.
  DeviceMesh(const World& world, const Shape& shape, const MeshOptions& options = {});

  /// Makes a mesh of the given world ranks, in row-major order. One axis may have the length -1,
  /// which stands for the length that uses them all.
  static DeviceMesh from_ranks(const World& world, const Shape& shape,
                               const std::vector<int>& ranks, const MeshOptions& options = {});

  /// Returns the sub-mesh along one axis that contains this rank. Does not communicate. Only its
  /// members take part in calls on it, so all the parallel sub-meshes can work at once.
  DeviceMesh operator[](std::string_view name) const;
  /// Returns the sub-mesh along several axes, in the order named, as in `mesh[{"y", "x"}]`.
  DeviceMesh operator[](std::initializer_list<std::string_view> names) const;

  const World& world() const;
  /// Returns the backend in use, which is never `kAutoBackend`.
  Backend backend() const;
  /// Returns the device that holds this rank's shards. The backend alone decides its type. A rank
  /// outside an NCCL mesh needs no GPU.
  Device device() const;
  const Shape& shape() const;
  int size() const;
  const std::vector<std::string>& names() const;
  /// Returns the members' world ranks, in row-major order.
  std::vector<int> ranks() const;

  bool is_member() const;
  /// Returns this rank's index along each axis. Throws if the rank is not a member.
  Shape coordinate() const;

  /// Whether both meshes have the same world, backend, shape, ranks and GPUs. Names and timeouts do
  /// not count. Two sub-meshes are equal only if the sub-meshes parallel to them are equal too.
  friend bool operator==(const DeviceMesh& a, const DeviceMesh& b);

  // The remaining members are for the library's own use.
  explicit DeviceMesh(std::shared_ptr<internal::MeshState> state) : state_(std::move(state)) {}
  internal::MeshState& state() const { return *state_; }

 private:
  std::shared_ptr<internal::MeshState> state_;
};

/// Returns a text such as "DeviceMesh(y=2, x=2, gloo)".
std::string to_string(const DeviceMesh& mesh);
std::ostream& operator<<(std::ostream& out, const DeviceMesh& mesh);

}  // namespace shardtensor
