#pragma once

#include <mpi.h>

#include <functional>
#include <memory>
#include <vector>

#include "shardtensor/collectives/fault/control_message.h"
#include "shardtensor/collectives/fault/timeout.h"

namespace shardtensor::internal {

/// Throws `kTransport` unless `code` is MPI_SUCCESS.
void check_mpi(int code, const char* call);

/// Whether MPI_Finalize has begun. This is known only once a `Communicator` has been made.
bool has_mpi_ended();
/// Whether making a `Communicator` has timed out.
bool has_mpi_stalled();
/// Calls the functions that were given to `before_mpi_ends`. MPI_Finalize does so too.
void announce_end_of_mpi();

/// A duplicate of an MPI communicator that returns its errors, and the control messages that travel
/// on it.
///
/// A message that arrives after its communicator was freed goes to the next one with the same
/// context id, which may be the application's. Control messages arrive unasked, so the ranks count
/// their messages, and after destruction add up the counts in the background. The communicator is
/// freed once all the messages have arrived. Those that a failure left without a receive are
/// discarded, since MPI_Finalize may abort or hang over an unmatched send.
class Communicator {
 public:
  /// Collective over `parent`. Throws an error that names `operation` if a rank does not arrive in
  /// time.
  Communicator(MPI_Comm parent, const char* operation, Seconds timeout);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  /// Returns the MPI handle. The caller sends on tags above 1, and counts each message with the two
  /// functions below.
  MPI_Comm handle() const;
  void count_sent(int peer);
  void count_received();
  /// Returns a communicator of these ranks, in this order, for collectives. It lasts as long as
  /// this one. The first call for a list blocks until all its ranks have made that call.
  MPI_Comm subgroup(const std::vector<int>& ranks);
  bool has_subgroup(const std::vector<int>& ranks) const;
  /// Takes over a send, or a cancelled receive, that the caller has given up on. Returns true if it
  /// is complete already. Otherwise its memory has to stay valid.
  bool adopt(MPI_Request request);
  /// Keeps the communicator from being freed, for a caller that has given up on a collective.
  void never_free();

  /// These two act as they do in `Transport`.
  void notify(int peer, const ControlMessage& message);
  std::unique_ptr<ControlMessage> poll();
  void before_mpi_ends(std::function<void()> fn);

  struct State;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace shardtensor::internal
