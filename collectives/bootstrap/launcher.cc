#include "shardtensor/collectives/bootstrap/launcher.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string_view>

#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {
namespace {

struct Launcher {
  const char* name;
  const char* task;
  const char* count = nullptr;
  const char* count_on_host = nullptr;
};

// Launchers start their daemons through each other, and tasks inherit the daemons' variables. So
// launchers that run inside others come first in this list. For example, under Hydra in a Slurm
// job, SLURM_PROCID numbers the hosts and not the tasks.
constexpr std::array kLaunchers = {
    Launcher{"Open MPI's mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    Launcher{"MVAPICH's mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
    Launcher{"a PMI launcher, such as MPICH's mpiexec,", "PMI_RANK", "PMI_SIZE"},
    Launcher{.name = "Hydra's mpiexec", .task = "PMI_ID", .count_on_host = "MPI_LOCALNRANKS"},
    Launcher{"Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"},
    Launcher{"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
    Launcher{.name = "PALS", .task = "PALS_RANKID", .count_on_host = "PALS_LOCAL_SIZE"},
    Launcher{"aprun", "ALPS_APP_PE"},
    Launcher{"Open MPI's mpirun", "OMPI_COMM_WORLD_RANK"},
    Launcher{"a PMIx launcher", "PMIX_RANK"},
    Launcher{"a PMI launcher", "PMI_RANK"},
};

bool is_set(const char* name) { return !environment_variable(name).empty(); }

// Reads one of the launcher's numbers, and adds it to the evidence.
int read_number(const char* name, Launch& launch) {
  const std::string text = environment_variable(name);
  int number = 0;
  if (!absl::SimpleAtoi(text, &number) || number < 0) {
    fail_argument("World: %s is \"%s\", where %s sets a whole number; unset it", name, text,
                  launch.launcher);
  }
  absl::StrAppend(&launch.evidence, launch.evidence.empty() ? "" : ", ", name, "=", text);
  return number;
}

// A batch script that was submitted from within a step inherits that step's variables. Slurm does
// set SLURM_TASK_PID afresh, and the parent of that process has a title such as "slurmstepd:
// [12.batch]".
bool is_in_batch_script() {
  std::string status;
  std::getline(std::ifstream("/proc/" + environment_variable("SLURM_TASK_PID") + "/stat"), status);
  std::string state;
  std::string parent;
  std::istringstream(status.substr(status.rfind(')') + 1)) >> state >> parent;
  std::string title;
  std::getline(std::ifstream("/proc/" + parent + "/cmdline"), title, '\0');
  return title.starts_with("slurmstepd") && title.find(".batch]") != std::string::npos;
}

// A command typed in the shell of `srun -n 4 --pty bash` runs just once. Unlike the step's own
// task, it has a POSIX process group of its own.
bool is_typed_in_step() {
  return is_set("SLURM_PTY_PORT") && environment_variable("SLURM_PROCID") == "0" &&
         getpgrp() != getsid(0) && !is_set("PMI_FD") && !is_set("PMIX_RANK");
}

bool has_started_us(const Launcher& launcher) {
  if (!is_set(launcher.task) || (launcher.count != nullptr && !is_set(launcher.count)))
    return false;
  const std::string_view task = launcher.task;
  if (task == "SLURM_PROCID") return !is_in_batch_script() && !is_typed_in_step();
  // Unless Hydra set it, a PMI_SIZE of 1 may be left from the shell in which srun was run.
  if (task == "PMI_RANK" && environment_variable("PMI_SIZE") == "1")
    return is_set("MPI_LOCALNRANKS") || !is_set("SLURM_STEP_NUM_TASKS");
  return true;
}

Launch::Protocol offered_protocol() {
  using enum Launch::Protocol;
  if (is_set("OMPI_COMM_WORLD_RANK")) return kOpenMpi;
  if (is_set("PMIX_RANK")) return kPmix;
  // Hydra offers PMI too, but has no PMI library for Open MPI to load.
  if (is_set("PMI_RANK")) return is_set("MPI_LOCALNRANKS") ? kOther : kPmi;
  for (const char* name : {"PMI_ID", "MV2_COMM_WORLD_RANK", "PALS_RANKID", "ALPS_APP_PE"}) {
    if (is_set(name)) return kOther;
  }
  return kNone;
}

}  // namespace

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::optional<Launch> launch_from_environment() {
  for (const Launcher& launcher : kLaunchers) {
    if (!has_started_us(launcher)) continue;
    Launch launch;
    launch.launcher = launcher.name;
    launch.protocol = offered_protocol();
    launch.task = read_number(launcher.task, launch);
    if (launcher.count != nullptr) launch.count = read_number(launcher.count, launch);
    const bool shares_host = launcher.count_on_host != nullptr && is_set(launcher.count_on_host) &&
                             read_number(launcher.count_on_host, launch) > 1;
    launch.has_other_tasks = launch.task > 0 || launch.count.value_or(1) > 1 || shares_host;
    return launch;
  }
  return {};
}

// If the launcher gives no count, task 0 may have other tasks on other hosts. MPI is sure to know
// of them only through PMIx.
void require_only_task(const char* operation, const Launch& launch) {
  const bool is_trusted =
      launch.protocol == Launch::Protocol::kOpenMpi || launch.protocol == Launch::Protocol::kPmix;
  if (!launch.has_other_tasks && (launch.count || is_trusted)) return;
  fail(ErrorCode::kUnavailable,
       "%s: %s started this process as %s (%s), but MPI cannot find the other tasks, so each would "
       "run the whole job by itself; launch with the mpirun of the MPI that shardtensor was built "
       "with or with `srun --mpi=pmix`, or set SHARDTENSOR_RENDEZVOUS to a directory that all "
       "tasks share%s. For tasks that are meant to be independent, use World::alone()",
       operation, launch.launcher,
       launch.count ? absl::StrFormat("one of %d tasks", *launch.count)
                    : "one of an unknown number of tasks",
       launch.evidence, launch.count ? "" : ", with RANK and WORLD_SIZE");
}

}  // namespace shardtensor::internal
