#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/spatial_order.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/portable/surface_query_item.h"

namespace shardtensor::internal::cpu {

void query_surface(const CompactArgs<SurfaceQuery>& args) {
  // One point costs about as much as this many elements of an elementwise kernel.
  constexpr int64_t kQueryCost = 4096;
  const std::vector<int64_t> order =
      spatial_order(args.array<double>(SurfaceQuery::kPoints), args.item_count, 3, 3);
  parallel_for(args.item_count, args.item_count * kQueryCost, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) surface_query_item(args, order[at]);
  });
}

}  // namespace shardtensor::internal::cpu
