#include "shardtensor/collectives/world.h"

#include "shardtensor/base/optional_parts.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/bootstrap/close_at_exit.h"
#include "shardtensor/collectives/bootstrap/launcher.h"
#include "shardtensor/collectives/transports/gloo/directory.h"
#include "shardtensor/collectives/transports/mpi/runtime.h"
#include "shardtensor/collectives/transports/threads/thread_transport.h"
#include "shardtensor/collectives/world_state.h"

namespace shardtensor {

World World::init(int /*argc*/, char** /*argv*/) {
  const std::optional<internal::Launch> launch = internal::launch_from_environment();
  const bool has_mpi = internal::is_mpi_job(launch);
  if (const auto options = internal::rendezvous_from_environment(launch, has_mpi)) {
    return from_directory(options->directory, options->rank, options->size);
  }
  if (has_mpi) internal::ensure_mpi();
  if (!has_mpi || internal::is_mpi_alone()) {
    internal::require_no_other_ranks();
    if (launch) internal::require_only_task("World", *launch);
  }
  if (!has_mpi) return alone();
  return World(std::make_shared<internal::WorldState>(internal::join_mpi_job(MPI_COMM_WORLD)));
}

World World::from_directory(const std::string& directory, int rank, int size) {
  internal::require_part("World: meeting in a directory (SHARDTENSOR_RENDEZVOUS)",
                         internal::OptionalPart::kGloo);
  if (rank < 0 || rank >= size) {
    internal::fail_argument(
        "World: there is no rank %d in a job of %d; number the ranks (RANK) from 0 to one less "
        "than their count (WORLD_SIZE)",
        rank, size);
  }
  if (size == 1) return alone();
  const auto state =
      std::make_shared<internal::WorldState>(internal::join_directory_job({directory, rank, size}));
  // A process that ends without disconnecting can lose the last messages that it sent. Under MPI,
  // finalising keeps it alive for long enough.
  internal::close_at_exit(state);
  return World(state);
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
