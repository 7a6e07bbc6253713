#include "shardtensor/core/map.h"

#include "shardtensor/collectives/trace/traced_call.h"
#include "shardtensor/core/redistribution.h"
#include "shardtensor/stencil/operands.h"

namespace shardtensor::internal {

void run_map(DType dtype, const ShardTensor& out, std::span<const ShardTensor* const> inputs,
             const Kernels& kernels) {
  check_operands("map", dtype, out, inputs);
  const TracedCall call(out.mesh().world(), "map", out);
  const RowKernel kernel = kernel_for("map", kernels, out);
  const Tensor& target = out.local();
  Inputs aligned;
  for (const ShardTensor* input : inputs) {
    aligned.push_back(reshard_if_needed("map", *input, out.spec()));
    const Tensor& source = aligned.back().local();
    const bool is_in_place =
        source.raw_data() == target.raw_data() && source.strides() == target.strides();
    if (!is_in_place && may_overlap(source.region(), target.region())) {
      aligned.back() = move_to("map", aligned.back(), aligned.back().spec());
    }
  }
  Neighbors none;
  const auto on_rows = [&](const Rows& rows) { kernel(rows, none); };
  out.state("map").storage().begin_write("map");
  sweep(locals_of(out, aligned), whole(target.shape()), /*may_stream=*/true, KernelRef<>(on_rows));
}

}  // namespace shardtensor::internal
