#include "shardtensor/collectives/transports/mpi/runtime.h"

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/backend.h"
#include "shardtensor/collectives/p2p/channel.h"
#include "shardtensor/collectives/transports/mpi/mpi_transport.h"

namespace shardtensor::internal {
namespace {

constexpr std::chrono::seconds kGraceAtExit{3};

// This is the process in which this library initialised MPI, or 0 if it did not.
pid_t owner = 0;
MPI_Comm exit_comm = MPI_COMM_NULL;

bool was_initialized() {
  int answer = 0;
  MPI_Initialized(&answer);
  return answer != 0;
}

// MPI_Finalize waits for all ranks without limit. So a rank that has failed, or has given up on
// another, waits only briefly, to let all ranks print their errors, and then aborts the job.
void end_mpi(int status, void* /*unused*/) {
  if (getpid() != owner || !is_mpi_running()) return;
  std::fflush(nullptr);
  announce_end_of_mpi();
  const bool has_failed = status != 0 || RankState::has_lost_a_rank() || has_mpi_stalled();
  const auto deadline = std::chrono::steady_clock::now() + kGraceAtExit;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(exit_comm, &request);
  int have_all_come = 0;
  while (MPI_Test(&request, &have_all_come, MPI_STATUS_IGNORE) == MPI_SUCCESS &&
         have_all_come == 0) {
    if (has_failed && std::chrono::steady_clock::now() > deadline) {
      MPI_Abort(MPI_COMM_WORLD, status != 0 ? status : EXIT_FAILURE);
    }
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  MPI_Finalize();
}

// Returns the name and the release of the MPI that this process's calls reach.
std::string mpi_title() {
  // That may be MPICH, whose texts are longer than Open MPI's header allows.
  std::array<char, std::max(MPI_MAX_LIBRARY_VERSION_STRING, 8192)> text = {};
  int length = 0;
  // MPI allows this call before MPI_Init, and it takes no handle.
  MPI_Get_library_version(text.data(), &length);
  const std::string all = text.data();
  const std::string title = all.substr(0, all.find_first_of(",\n"));
  return absl::StrJoin(absl::StrSplit(title, absl::ByAnyChar(" \t"), absl::SkipEmpty()), " ");
}

// A program that links another MPI takes our calls too, and would crash on our handles. Vendors
// rename both families, so only a name that is known to be of the other family is refused.
void require_same_mpi_family() {
#if defined(OPEN_MPI)
  const char* own = "Open MPI";
  const std::array others = {"MPICH", "MVAPICH", "Intel"};
#elif defined(MPICH)
  const char* own = "MPICH";
  const std::array others = {"Open MPI"};
#else
  const char* own = "";
  const std::array<const char*, 0> others = {};
#endif
  const std::string title = mpi_title();
  const auto is_in_title = [&](const char* name) { return absl::StrContains(title, name); };
  if (std::ranges::any_of(others, is_in_title)) {
    fail(ErrorCode::kUnavailable,
         "World: shardtensor was built with %s, but this program has loaded %s; build both with "
         "the same MPI",
         own, loaded_mpi());
  }
}

}  // namespace

std::string loaded_mpi() {
  // MPI_Init itself may be a profiler's.
  Dl_info found = {};
  if (dladdr(dlsym(RTLD_DEFAULT, "PMPI_Init"), &found) == 0) return mpi_title();
  return absl::StrCat(mpi_title(), ", from ", found.dli_fname);
}

bool is_mpi_running() {
  int was_finalized = 0;
  MPI_Finalized(&was_finalized);
  return was_initialized() && was_finalized == 0;
}

bool is_mpi_job(const std::optional<Launch>& launch) {
  if (was_initialized()) return true;
  if (!launch) return false;
#ifdef OPEN_MPI
  // Under these launchers, Open MPI would start each task alone or, within a Slurm job, abort.
  if (launch->protocol == Launch::Protocol::kOther) return false;
#endif
  return launch->protocol != Launch::Protocol::kNone;
}

bool is_mpi_alone() {
  int size = 0;
  if (is_mpi_running()) MPI_Comm_size(MPI_COMM_WORLD, &size);
  return size == 1;
}

std::string_view timeout_advice() {
  return owner == 0 ? ". MPI cannot cancel a transfer: keep borrowed arrays alive, and end the job "
                      "with MPI_Abort, since MPI_Finalize may block"
                    : "";
}

void ensure_mpi() {
  require_same_mpi_family();
  if (was_initialized()) return;
  int provided = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided), "MPI_Init_thread");
  check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &exit_comm), "MPI_Comm_dup");
  owner = getpid();
  on_exit(end_mpi, nullptr);
}

Bootstrap join_mpi_job(MPI_Comm comm) {
  if (!is_mpi_running()) {
    fail(ErrorCode::kUnavailable,
         "World: MPI is not running; make the world between MPI_Init and MPI_Finalize");
  }
  int is_intercommunicator = 0;
  if (comm != MPI_COMM_NULL) MPI_Comm_test_inter(comm, &is_intercommunicator);
  if (comm == MPI_COMM_NULL || is_intercommunicator != 0) {
    fail_argument("world_from_mpi: got %s; pass an intracommunicator that this rank belongs to",
                  comm == MPI_COMM_NULL ? "MPI_COMM_NULL" : "an intercommunicator");
  }
  Bootstrap bootstrap;
  check_mpi(MPI_Comm_rank(comm, &bootstrap.rank), "MPI_Comm_rank");
  check_mpi(MPI_Comm_size(comm, &bootstrap.size), "MPI_Comm_size");
  // The application may free its communicator, so later transports duplicate our first one.
  auto control = std::make_unique<Communicator>(comm, "World", effective_timeout(kDefaultTimeout));
  bootstrap.open_mpi = [parent = control->handle()](const char* operation, Seconds timeout) {
    return make_mpi_transport(std::make_unique<Communicator>(parent, operation, timeout));
  };
  bootstrap.control = make_mpi_transport(std::move(control));
  return bootstrap;
}

}  // namespace shardtensor::internal
