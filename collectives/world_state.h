#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "shardtensor/collectives/backend.h"
#include "shardtensor/collectives/channel.h"
#include "shardtensor/collectives/process_group.h"
#include "shardtensor/collectives/seat.h"

namespace shardtensor::internal {

/// What stands behind a `World`: the control group, and one channel per backend in use.
class WorldState {
 public:
  explicit WorldState(Seat seat);

  int rank() const { return control_->rank(); }
  int size() const { return control_->size(); }
  Traffic traffic() const { return siblings_->traffic; }

  /// All ranks, over the launcher's own transport. For metadata only.
  ProcessGroup& control() { return *control_; }

  /// A new group of all ranks on `backend`. Collective. Groups share a backend's connections until
  /// those fail on any rank; the next call then makes fresh ones. SHARDTENSOR_TIMEOUT overrides
  /// `timeout`.
  std::unique_ptr<ProcessGroup> connect(const char* operation, Backend backend, Seconds timeout);

  /// See `World::agree`.
  void agree(const std::function<void()>& fn);

  /// Disconnects now, although meshes may live on.
  void close();

 private:
  std::shared_ptr<Channel> open_channel(const char* operation, Backend backend);

  std::shared_ptr<Channel::Siblings> siblings_ = std::make_shared<Channel::Siblings>();
  std::function<std::unique_ptr<Transport>()> open_mpi_;
  std::unique_ptr<ProcessGroup> control_;
  std::array<std::shared_ptr<Channel>, 2> current_;  // By backend.
  std::vector<std::weak_ptr<Channel>> channels_;
  uint64_t groups_made_ = 0;
};

}  // namespace shardtensor::internal
