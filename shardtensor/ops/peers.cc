#include "shardtensor/ops/peers.h"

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
  const Parcel parcel = {from_vector(counts, {size()}), Tensor::empty({size()}, DType::kInt64)};
  const Starts one_each = starts_of(std::vector<int64_t>(size(), 1));
  exchange({&parcel, 1}, one_each, one_each, 0, /*is_metadata=*/true);
  return starts_of(parcel.incoming.to_vector<int64_t>());
}

void Peers::exchange(std::span<const Parcel> parcels, const Starts& sent, const Starts& received,
                     int dim, bool is_metadata) const {
  Batch batch;
  for (int64_t peer = 0; peer < size(); ++peer) {
    for (const Parcel& parcel : parcels) {
      const Tensor out = parcel.outgoing.slice(dim, sent[peer], sent[peer + 1]);
      const Tensor in = parcel.incoming.slice(dim, received[peer], received[peer + 1]);
      if (out.numel() != 0) batch.sends.push_back({ranks_[peer], out.region()});
      if (in.numel() != 0) batch.receives.push_back({ranks_[peer], in.region()});
    }
  }
  const Tensor& first = parcels[0].outgoing;
  ProcessGroup& members = *mesh_.state().members;
  (first.device().is_cpu() ? members.on_host() : members)
      .exchange({.operation = operation(),
                 .dtype = first.dtype(),
                 .specs = specs_,
                 .is_metadata = is_metadata},
                batch);
}

}  // namespace shardtensor::internal
