#include "shardtensor/ops/indexing/peers.h"

#include <algorithm>

#include "shardtensor/collectives/executor/executor.h"
#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor::internal {

Peers::Peers(DeviceMesh mesh, const std::vector<int>& axes, const Fingerprint& specs)
    : mesh_(std::move(mesh)),
      specs_(specs),
      ranks_(mesh_.state().topology.section(axes, *mesh_.state().coordinate).ranks()) {}

Starts Peers::incoming_for(const Starts& sent) const {
  std::vector<int64_t> counts(size());
  for (int64_t peer = 0; peer < size(); ++peer) counts[peer] = sent[peer + 1] - sent[peer];
  const RowBuffers buffers = {from_vector(counts, {size()}),
                              Tensor::empty({size()}, DType::kInt64)};
  const Starts one_each = starts_of(std::vector<int64_t>(size(), 1));
  exchange({&buffers, 1}, one_each, one_each, 0, /*is_metadata=*/true);
  return starts_of(buffers.incoming.to_vector<int64_t>());
}

void Peers::exchange(std::span<const RowBuffers> row_buffers, const Starts& sent,
                     const Starts& received, int dim, bool is_metadata) const {
  std::vector<Region> arrays;
  std::vector<Shape> shapes;
  for (const RowBuffers& buffers : row_buffers) {
    arrays.push_back(buffers.outgoing.region());
    arrays.push_back(buffers.incoming.region());
    shapes.push_back(buffers.outgoing.shape());
  }
  ProcessGroup& members = *mesh_.state().members;
  execute(arrays[0].device.is_cpu() ? members.on_cpu() : members,
          {.operation = operation(),
           .dtype = arrays[0].dtype,
           .specs = specs_,
           .is_metadata = is_metadata},
          plan_rows(ranks_, sent, received, shapes, dim), arrays);
}

}  // namespace shardtensor::internal
