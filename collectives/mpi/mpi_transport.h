#pragma once

#include <mpi.h>

#include <memory>

#include "shardtensor/collectives/transport.h"

namespace shardtensor::internal {

/// Whether MPI is initialised and not yet finalised.
bool is_mpi_running();

/// Throws `kTransport` unless `code` is MPI_SUCCESS.
void check_mpi(int code, const char* call);

/// A copy of `comm` that returns its errors. Collective.
MPI_Comm duplicate(MPI_Comm comm);

/// Takes over `comm`. `is_borrowed` says that the host, not this library, ends MPI.
std::unique_ptr<Transport> make_mpi_transport(MPI_Comm comm, bool is_borrowed);

}  // namespace shardtensor::internal
