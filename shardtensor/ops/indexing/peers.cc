#include "shardtensor/ops/indexing/peers.h"

#include <algorithm>
#include <numeric>

#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor::internal {

Starts starts_of(const std::vector<int64_t>& counts) {
  Starts starts = {0};
  std::partial_sum(counts.begin(), counts.end(), std::back_inserter(starts));
  return starts;
}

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
  P2POps ops;
  for (int64_t peer = 0; peer < size(); ++peer) {
    for (const RowBuffers& buffers : row_buffers) {
      const Tensor out = buffers.outgoing.slice(dim, sent[peer], sent[peer + 1]);
      const Tensor in = buffers.incoming.slice(dim, received[peer], received[peer + 1]);
      if (out.numel() != 0) ops.sends.push_back({ranks_[peer], out.region()});
      if (in.numel() != 0) ops.receives.push_back({ranks_[peer], in.region()});
    }
  }
  const Tensor& first = row_buffers[0].outgoing;
  ProcessGroup& members = *mesh_.state().members;
  (first.device().is_cpu() ? members.on_cpu() : members)
      .exchange({.operation = operation(),
                 .dtype = first.dtype(),
                 .specs = specs_,
                 .is_metadata = is_metadata},
                ops);
}

}  // namespace shardtensor::internal
