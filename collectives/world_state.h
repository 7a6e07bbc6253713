#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/base/export.h"
#include "shardtensor/base/random_state.h"
#include "shardtensor/collectives/backend.h"
#include "shardtensor/collectives/bootstrap/bootstrap.h"
#include "shardtensor/collectives/p2p/channel.h"
#include "shardtensor/collectives/p2p/cpu_group.h"

namespace shardtensor::internal {

class NcclContext;

/// The state behind a `World`: the control group, and one channel for each route in use.
class WorldState {
 public:
  /// The backend and the hardware that a mesh's messages go through.
  struct Route {
    Backend backend = Backend::kGloo;
    std::string network_interface = {};  ///< Only Gloo uses this.
    std::optional<int> gpu = {};         ///< Only NCCL uses this.

    bool operator==(const Route& other) const {
      return backend == other.backend &&
             (backend != Backend::kGloo || network_interface == other.network_interface) &&
             (backend != Backend::kNccl || gpu == other.gpu);
    }
  };

  struct Connection {
    std::shared_ptr<CpuGroup> world_group;
    /// This is null except on NCCL, where `world_group` is on this context's CPU channel.
    std::shared_ptr<NcclContext> nccl_context;
  };

  explicit WorldState(Bootstrap bootstrap);
  WorldState(const WorldState&) = delete;
  WorldState& operator=(const WorldState&) = delete;
  ~WorldState();

  int rank() const { return control_.rank(); }
  int size() const { return control_.size(); }
  bool is_on_mpi() const { return open_mpi_ != nullptr; }
  Traffic traffic() const { return rank_state_->traffic; }
  /// Returns the smallest share that any rank has of its host's cores, which is known once there is
  /// a mesh.
  int cores() const { return cores_; }
  /// The state of the rank's default `Generator`.
  const std::shared_ptr<RandomState>& random_state() const { return random_state_; }

  /// Returns null unless SHARDTENSOR_TRACE is set.
  Trace* trace() const { return rank_state_->trace.get(); }

  /// Returns the group of all ranks over the launcher's own transport, which is for metadata only.
  /// Until the next call, its waits last as long as those of making a mesh with this `timeout`.
  SHARDTENSOR_EXPORT ProcessGroup& control(Seconds timeout = kDefaultTimeout);

  /// Makes a new group of all ranks. Collective. Groups share a route's connections until those
  /// fail on any rank; the next call then makes fresh ones. SHARDTENSOR_TIMEOUT overrides
  /// `timeout`.
  Connection connect(const char* operation, const Route& route, Seconds timeout);

  /// Implements `World::agree`.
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
  /// Drops the links that have failed on any rank. Also fails those on which a message was sent
  /// that no rank expected, and returns that error. On the remaining links, the ranks are in step.
  /// Collective.
  std::optional<Error> review_links(const char* operation);
  void announce_departure();

  std::shared_ptr<RankState> rank_state_ = std::make_shared<RankState>();
  decltype(Bootstrap::open_mpi) open_mpi_;
  decltype(Bootstrap::open_threads) open_threads_;
  CpuGroup control_;
  std::vector<Link> links_;  // These are in the same order on every rank.
  std::vector<std::weak_ptr<Channel>> channels_;
  int cores_ = 0;
  std::shared_ptr<RandomState> random_state_ = std::make_shared<RandomState>();
  uint64_t groups_made_ = 0;
  Seconds longest_timeout_ = kDefaultTimeout;
  bool has_left_ = false;
};

}  // namespace shardtensor::internal
