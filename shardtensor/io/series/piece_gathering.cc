#include "shardtensor/io/series/piece_gathering.h"

#include "shardtensor/collectives/executor/executor.h"
#include "shardtensor/mesh/layout.h"
#include "shardtensor/mesh/mesh_state.h"
#include "shardtensor/planner/routes/chunk_grid.h"

namespace shardtensor::internal {

void gather_piece(const char* operation, const ShardTensor& tensor, const std::vector<Box>& wanted,
                  const Tensor& into) {
  const DeviceMesh& mesh = tensor.mesh();
  const Box places = whole(mesh.shape());
  const Shape own_place = mesh.coordinate();
  const int64_t own_index = ravel_index(places, own_place);
  const Box& own_wanted = wanted[own_index];
  const Box own_box = tensor.local_box();
  const Tensor local = tensor.device().is_cpu() ? tensor.local() : tensor.local().to(Device::cpu());
  // A rank exchanges only with those that hold the same copy of the tensor.
  const auto has_own_copy = [&](const Shape& place) {
    for (int axis = 0; axis < place.size(); ++axis) {
      if (!tensor.placements()[axis].is_shard() && place[axis] != own_place[axis]) return false;
    }
    return true;
  };

  CommPlan plan;
  const std::vector<int> ranks = mesh.ranks();
  for (int64_t index = 0; index < std::ssize(ranks); ++index) {
    if (!has_own_copy(unravel_index(places, index))) continue;
    const Box outgoing = intersect(wanted[index], own_box);
    const Box incoming = intersect(own_wanted, tensor.spec().box(ranks[index]));
    if (index != own_index) {
      if (!outgoing.empty())
        plan.sends.push_back({ranks[index], {0, relative_to(outgoing, own_box.offset)}});
      if (!incoming.empty())
        plan.receives.push_back({ranks[index], {1, relative_to(incoming, own_wanted.offset)}});
    } else if (!incoming.empty()) {
      into.slice(relative_to(incoming, own_wanted.offset))
          .copy_from(local.slice(relative_to(incoming, own_box.offset)));
    }
  }
  std::vector<Region> arrays = {local.region()};
  if (!own_wanted.empty()) arrays.push_back(into.region());
  Signature signature = {.operation = operation, .dtype = tensor.dtype()};
  signature.specs.add(tensor.spec().layout().fingerprint());
  execute(*mesh.state().cpu_members(), signature, plan, arrays);
}

}  // namespace shardtensor::internal
