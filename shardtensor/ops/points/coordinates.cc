#include "shardtensor/ops/points/coordinates.h"

#include "shardtensor/core/solved_layouts.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/kernels/reduce.h"
#include "shardtensor/ops/indexing/index_lists.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {

ShardSpec whole_points_spec(const ShardTensor& points) {
  const int last = points.ndim() - 1;
  return SpecBuilder(resolved_spec(points)).unshard(last, last > 0 ? Shard(0) : Replicate()).spec();
}

Tensor compact_on_cpu(const Tensor& values, DType dtype) {
  return contiguous(as_dtype(values.device().is_cpu() ? values : values.to(Device::cpu()), dtype));
}

void check_coordinates(const char* what, const ShardTensor& points, double limit,
                       ProcessGroup* group) {
  if (group == nullptr) return;
  double stray = 0;
  const Tensor& own = points.local();
  for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
    if (own.numel() == 0) break;
    const Tensor total = fresh_totals(op, Shape::filled(own.ndim(), 1), own.dtype(), own.device());
    reduce_into(op, total, own);
    if (const auto extreme = total.item<double>(); !(std::abs(extreme) <= limit)) stray = extreme;
  }
  throw_first_problem(
      *group, stray == 0 ? ""
                         : absl::StrFormat("rank %d has a %s with the coordinate %g; they have to "
                                           "be finite, and within %g of 0",
                                           points.mesh().world().rank(), what, stray, limit));
}

}  // namespace shardtensor::internal
