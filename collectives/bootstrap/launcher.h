#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace shardtensor::internal {

/// What a launcher's environment variables say about this process. A *task* is one of the processes
/// that the launcher started.
struct Launch {
  /// How the launcher lets MPI find the other tasks.
  enum class Protocol : uint8_t { kNone, kOpenMpi, kPmix, kPmi, kOther };

  const char* launcher = "";
  Protocol protocol = Protocol::kNone;
  int task = 0;
  /// The number of tasks, which some launchers do not give.
  std::optional<int> count;
  /// The variables that were read, in a form such as "PMI_RANK=1, PMI_SIZE=4".
  std::string evidence;
  /// Whether there is any sign of a second task.
  bool has_other_tasks = false;
};

/// Returns the innermost launch that this process is a task of, if there is one. A batch script, or
/// an interactive shell in an allocation, does not count as a task. Throws if the variables are
/// malformed.
std::optional<Launch> launch_from_environment();

/// Throws an error that says how to launch, unless this process is the launch's only task. Call it
/// before running as a job of one rank.
void require_only_task(const char* operation, const Launch& launch);

/// Returns the value of an environment variable, or an empty string if it is not set.
std::string environment_variable(const char* name);

}  // namespace shardtensor::internal
