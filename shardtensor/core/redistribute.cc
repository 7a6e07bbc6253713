// The methods of ShardTensor that move data.

#include <utility>

#include "shardtensor/base/memory/pool.h"
#include "shardtensor/base/util/thread_context.h"
#include "shardtensor/core/bound_redistribution.h"
#include "shardtensor/core/redistribution.h"
#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/mesh/mesh_call.h"

namespace shardtensor {

ShardTensor ShardTensor::redistribute(const std::vector<Placement>& placements) const {
  constexpr const char* kOperation = "redistribute";
  const internal::TensorState& self = state(kOperation);
  const internal::MeshCall call(self.mesh(), kOperation, *this);
  const ShardSpec spec(mesh(), internal::RedistributionCache::of(self.mesh())
                                   .with_placements(kOperation, self.layout(), placements));
  return internal::with_gradient_of(kOperation, *this, internal::move_to(kOperation, *this, spec));
}

ShardTensor ShardTensor::redistribute(const ShardSpec& spec) const {
  const internal::MeshCall call(state("redistribute").mesh(), "redistribute", *this);
  return internal::with_gradient_of("redistribute", *this,
                                    internal::move_to("redistribute", *this, spec));
}

Tensor ShardTensor::full_tensor() const {
  constexpr const char* kOperation = "full_tensor";
  const internal::TensorState& self = state(kOperation);
  const internal::MeshCall call(self.mesh(), kOperation, *this);
  self.mesh().require_member(kOperation);
  const std::vector<Placement> replicated(placements().size(), Replicate());
  const ShardSpec whole(mesh(), internal::RedistributionCache::of(self.mesh())
                                    .with_placements(kOperation, self.layout(), replicated));
  // As in `gather`, the result is one that a forked child can read.
  const internal::ScopedValue is_private(internal::thread_context.wants_private_memory, true);
  return internal::move_to(kOperation, *this, whole).local();
}

Tensor ShardTensor::gather(int dst) const {
  constexpr const char* kOperation = "gather";
  const internal::TensorState& self = state(kOperation);
  const internal::MeshState& home = self.mesh();
  const internal::MeshCall call(home, kOperation, *this);
  home.check_root(kOperation, "dst", dst);
  // A rank outside the mesh may have no GPU.
  const bool is_member = home.topology.coordinate_of(dst).has_value();
  const internal::Redistribution move = {.operation = kOperation,
                                         .mesh = home,
                                         .is_among_members = is_member,
                                         .dtype = dtype(),
                                         .root = dst,
                                         .is_through_host = !is_member};
  Tensor whole;
  if (home.world.rank() == dst) {
    // No other rank reads the result, and a forked child may want to.
    const internal::ScopedValue is_private(internal::thread_context.wants_private_memory, true);
    whole = internal::allocate_local(kOperation, move.partners(), shape(), dtype(),
                                     is_member ? home.device : Device::cpu());
  }
  move.run({self.layout(), self.local}, {internal::Layout::on_one_rank(dst, shape()), whole});
  return whole;
}

}  // namespace shardtensor
