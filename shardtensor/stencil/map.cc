#include "shardtensor/core/map.h"

#include "shardtensor/collectives/trace/traced_call.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/redistribution.h"
#include "shardtensor/stencil/operands.h"

namespace shardtensor::internal {

void run_map(DType dtype, const ShardTensor& out, std::span<const ShardTensor* const> inputs,
             const Kernels& kernels) {
  check_operands("map", dtype, out, inputs);
  const TracedCall call(out.mesh().world(), "map", out);
  const RowKernel kernel = kernel_for("map", kernels, out);
  const Tensor& target = out.local();
  KernelInputs aligned;
  for (const ShardTensor* input : inputs) {
    aligned.push_back(*input);
    if (input->spec() != out.spec()) {
      const OperatorCall moving("map", *input);
      aligned.back() = reshard_if_needed(*input, out.spec());
    }
    const Tensor& source = aligned.back().local();
    const bool is_in_place =
        source.raw_data() == target.raw_data() && source.strides() == target.strides();
    if (!is_in_place && may_overlap(source.region(), target.region())) {
      aligned.back() = redistribute_as("map", aligned.back(), aligned.back().spec());
    }
  }
  Neighbors none;
  const auto on_rows = [&](const Rows& rows) { kernel(rows, none); };
  out.state("map").storage().begin_write("map");
  note_lineage_of_write(out, inputs, kernels.function_hash);
  sweep(locals_of(out, aligned), whole(target.shape()), /*may_stream=*/true, KernelRef<>(on_rows));
}

}  // namespace shardtensor::internal
