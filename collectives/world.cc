#include "shardtensor/collectives/world.h"

#include "shardtensor/collectives/mpi/runtime.h"
#include "shardtensor/collectives/threads/thread_transport.h"
#include "shardtensor/collectives/world_state.h"

namespace shardtensor {

World World::init(int /*argc*/, char** /*argv*/) {
  if (!internal::ensure_mpi_if_launched()) return alone();
  return World(std::make_shared<internal::WorldState>(internal::join_mpi_job(MPI_COMM_WORLD)));
}

World World::alone() {
  return World(
      std::make_shared<internal::WorldState>(std::move(internal::make_thread_job(1).front())));
}

int World::rank() const { return state_->rank(); }

int World::size() const { return state_->size(); }

Traffic World::traffic() const { return state_->traffic(); }

void World::agree_on(const std::function<void()>& fn) const { state_->agree(fn); }

}  // namespace shardtensor
