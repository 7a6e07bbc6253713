#pragma once

#include <mpi.h>

#include <optional>
#include <string>
#include <string_view>

#include "shardtensor/collectives/bootstrap/bootstrap.h"
#include "shardtensor/collectives/bootstrap/launcher.h"

namespace shardtensor::internal {

/// Returns the name, the release and the file of the MPI library that this process has loaded.
std::string loaded_mpi();

/// Whether MPI is initialised and not yet finalised.
bool is_mpi_running();

/// Returns what an application that started MPI itself has to do after a timeout. The text is
/// appended to the error's.
std::string_view timeout_advice();

/// Whether the program has initialised MPI, or has a launcher that this MPI may be able to join.
bool is_mpi_job(const std::optional<Launch>& launch);

/// Whether MPI is running, and knows of no process but this one.
bool is_mpi_alone();

/// Starts MPI unless the program has, and in that case also ends it at exit. Throws if the program
/// has loaded another MPI than the library was built with.
void ensure_mpi();

/// Joins the job that consists of the ranks of `comm`. Collective over `comm`, which is duplicated
/// and otherwise left alone.
Bootstrap join_mpi_job(MPI_Comm comm);

}  // namespace shardtensor::internal
