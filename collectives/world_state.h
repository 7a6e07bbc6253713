#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/base/random_state.h"
#include "shardtensor/collectives/backend.h"
#include "shardtensor/collectives/bootstrap/bootstrap.h"
#include "shardtensor/collectives/p2p/channel.h"
#include "shardtensor/collectives/p2p/host_group.h"

namespace shardtensor::internal {

class NcclContext;

/// What stands behind a `World`: the control group, and one channel per route in use.
class WorldState {
 public:
  /// Which way a mesh's messages go.
  struct Route {
    Backend backend = Backend::kGloo;
    std::string network_interface = {};  ///< Of Gloo only.
    std::optional<int> gpu = {};         ///< Of NCCL only.

    bool operator==(const Route& other) const {
      return backend == other.backend &&
             (backend != Backend::kGloo || network_interface == other.network_interface) &&
             (backend != Backend::kNccl || gpu == other.gpu);
    }
  };

  struct Connection {
    std::shared_ptr<HostGroup> world_group;
    std::shared_ptr<NcclContext>
        nccl_context;  ///< Null but for NCCL, whose CPU channel `world_group` is on.
  };

  explicit WorldState(Bootstrap bootstrap);
  WorldState(const WorldState&) = delete;
  WorldState& operator=(const WorldState&) = delete;
  ~WorldState();

  int rank() const { return control_.rank(); }
  int size() const { return control_.size(); }
  bool is_on_mpi() const { return open_mpi_ != nullptr; }
  Traffic traffic() const { return siblings_->traffic; }
  /// This rank's share of its host's cores. Known once there is a mesh.
  int cores() const { return cores_; }
  /// The state of the rank's default `Generator`.
  const std::shared_ptr<RandomState>& random_state() const { return random_state_; }

  /// Null unless SHARDTENSOR_TRACE is set.
  Trace* trace() const { return siblings_->trace.get(); }

  /// All ranks, over the launcher's own transport, for metadata only. Until the next call, its
  /// waits last as long as those of making a mesh with this `timeout`.
  ProcessGroup& control(Seconds timeout = kDefaultTimeout);

  /// A new group of all ranks. Collective. Groups share a route's connections until those fail on
  /// any rank; the next call then makes fresh ones. SHARDTENSOR_TIMEOUT overrides `timeout`.
  Connection connect(const char* operation, const Route& route, Seconds timeout);

  /// See `World::agree`.
  void agree(const std::function<void()>& fn);

  /// Disconnects now, although meshes may live on.
  void close();

 private:
  struct Link {
    Route route;
    std::shared_ptr<Channel> channel;
    std::shared_ptr<NcclContext> nccl_context;
  };

  bool is_over_mpi(const Route& route) const {
    return is_on_mpi() && route.backend != Backend::kGloo;
  }
  std::unique_ptr<Transport> open_transport(const char* operation, const Route& route,
                                            Seconds timeout);
  /// Collective. Drops the links that have failed on any rank. Fails those on which a message was
  /// sent that no rank expected, and returns that error. On the rest, ranks are in step.
  std::optional<Error> review_links(const char* operation);
  void say_farewell();

  std::shared_ptr<Channel::Siblings> siblings_ = std::make_shared<Channel::Siblings>();
  decltype(Bootstrap::open_mpi) open_mpi_;
  HostGroup control_;
  std::vector<Link> links_;  // In the same order on every rank.
  std::vector<std::weak_ptr<Channel>> channels_;
  int cores_ = 0;
  std::shared_ptr<RandomState> random_state_ = std::make_shared<RandomState>();
  uint64_t groups_made_ = 0;
  Seconds longest_timeout_ = kDefaultTimeout;
  bool has_left_ = false;
};

}  // namespace shardtensor::internal
