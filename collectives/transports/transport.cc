#include "shardtensor/collectives/transports/transport.h"

#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {

Transport::Request Transport::start_collective(const Collective& /*collective*/) {
  fail(ErrorCode::kUnavailable, "this backend has no collectives of its own");
}

void fail_connection(int rank, int peer) {
  fail(ErrorCode::kTransport,
       "rank %d lost its connection to rank %d, which has failed or left the job; make sure that "
       "every rank makes this call",
       rank, peer);
}

}  // namespace shardtensor::internal
