#include "shardtensor/core/scatter.h"

#include <utility>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/collectives/trace/traced_call.h"
#include "shardtensor/core/gathered_local_info.h"
#include "shardtensor/core/redistribution.h"

namespace shardtensor {

ShardTensor scatter_tensor(const Tensor& tensor, int src, const DeviceMesh& mesh,
                           std::vector<Placement> placements, const Cuts& cuts) {
  constexpr const char* kOperation = "scatter_tensor";
  const internal::MeshState& home = mesh.state();
  const internal::TracedCall call(home.world, kOperation, tensor);
  internal::Hash of_cuts = internal::Hash().add(cuts.is_balanced());
  for (const std::vector<int64_t>& lengths : cuts.lengths()) of_cuts.add_all(lengths);
  const internal::GatheredLocalInfo infos(kOperation, home, tensor, placements, src,
                                          of_cuts.value());

  home.check_root(kOperation, "src", src);
  const internal::GatheredLocalInfo::Answer& source = infos.of(src);
  if (!source.is_defined) {
    internal::fail_argument(
        "scatter_tensor: src is rank %d, whose tensor is undefined; pass the data on that rank",
        src);
  }
  const ShardSpec spec(
      mesh, internal::Layout(kOperation, home.topology, source.shape, std::move(placements), cuts));

  const bool is_member = home.topology.coordinate_of(src).has_value();
  // A rank outside the mesh has no GPU of the mesh's, so any will do.
  if (!source.device.is_cpu() && (is_member || home.device.is_cpu()))
    infos.require_mesh_device(kOperation, src);
  const internal::Redistribution move = {.operation = kOperation,
                                         .mesh = home,
                                         .is_among_members = is_member,
                                         .dtype = source.dtype,
                                         .root = src,
                                         .is_through_host = !is_member || source.device.is_cpu()};
  Tensor local = internal::allocate_local(kOperation, move.partners(), spec.local_box().shape,
                                          source.dtype, home.device);
  move.run({internal::Layout::on_one_rank(src, source.shape), tensor}, {spec.layout(), local});
  return internal::with_lineage(internal::wrap(spec, std::move(local)), infos.lineage());
}

}  // namespace shardtensor
