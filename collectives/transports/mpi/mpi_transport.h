#pragma once

#include <memory>

#include "shardtensor/collectives/transports/mpi/communicator.h"
#include "shardtensor/collectives/transports/transport.h"

namespace shardtensor::internal {

std::unique_ptr<Transport> make_mpi_transport(std::unique_ptr<Communicator> communicator);

}  // namespace shardtensor::internal
