#pragma once

#include <mpi.h>

#include <functional>
#include <memory>

#include "shardtensor/collectives/fault/control_message.h"
#include "shardtensor/collectives/fault/timeout.h"

namespace shardtensor::internal {

/// Throws `kTransport` unless `code` is MPI_SUCCESS.
void check_mpi(int code, const char* call);

/// Whether MPI_Finalize has begun. It knows only once a `Communicator` has been made.
bool has_mpi_ended();
/// Whether making a `Communicator` has timed out.
bool has_mpi_stalled();
/// Makes the calls that `before_mpi_ends` asked for. MPI_Finalize does so too.
void announce_end_of_mpi();

/// A duplicate communicator that returns its errors, and the notices that travel on it.
///
/// A message that arrives after its communicator was freed goes to the next one with that context,
/// which may be the host's. Notices come unasked, so ranks count their messages and add up the
/// counts in the background after destruction. The communicator is freed once all have arrived.
class Communicator {
 public:
  /// Collective over `parent`. Throws in the name of `operation` if a rank does not come in time.
  Communicator(MPI_Comm parent, const char* operation, Seconds timeout);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  /// Its user sends on tags above 0, and counts each message.
  MPI_Comm handle() const;
  void count_sent(int peer);
  void count_received();
  /// For a user that has given up on some of its messages.
  void never_free();

  /// As in `Transport`.
  void notify(int peer, const ControlMessage& control_message);
  std::unique_ptr<ControlMessage> poll();
  void before_mpi_ends(std::function<void()> fn);

  struct Ledger;

 private:
  std::shared_ptr<Ledger> ledger_;
};

}  // namespace shardtensor::internal
