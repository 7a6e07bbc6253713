#include "shardtensor/ops/shape/flip.h"

#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

class Flip final : public LinearPrimitive {
 public:
  explicit Flip(std::vector<int> dims) : dims_(std::move(dims)) {}

  uint64_t hash() const override { return hash_of("Flip", dims_); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor source = reshard_if_needed(inputs[0], resolved_spec(inputs[0]));
    const ShardTensor result = allocate(operation(), source.spec(), source.dtype());
    write_flipped(result, source, dims_);
    return {result};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    const ShardTensor& x = inputs[0];
    IndexMap map = IndexMap::identity(x.shape());
    for (const int dim : dims_) map.dims[dim].runs = {{0, x.shape()[dim], x.shape()[dim] - 1, -1}};
    return {
        evaluator.result(evaluator.graph().gather(evaluator.read(x), std::move(map), x.spec()))};
  }

  Tensors vjp(const BackwardContext& context) const override {
    return {dispatch(*this, context.gradient())};
  }

 private:
  std::vector<int> dims_;
};

}  // namespace

// A reversed shard belongs at the mirrored position, so the ranks along its axes count backwards.
void internal::write_flipped(const ShardTensor& target, const ShardTensor& x,
                             const std::vector<int>& dims) {
  const MeshTopology& topology = x.spec().layout().topology();
  SpecBuilder builder(x.spec());
  Tensor local = x.local();
  for (const int dim : dims) {
    std::ranges::reverse(builder.lengths[dim]);
    local = flipped(local, dim);
  }
  std::vector<int> ranks(topology.size());
  for (int index = 0; index < topology.size(); ++index) {
    Coordinate place = topology.coordinate_at(index);
    for (int axis = 0; axis < place.size(); ++axis) {
      const Placement placement = builder.placements[axis];
      if (placement.is_shard() && std::ranges::count(dims, placement.dim()) != 0)
        place[axis] = topology.shape()[axis] - 1 - place[axis];
    }
    ranks[index] = topology.rank_at(place);
  }
  const Layout mirrored(operation(), MeshTopology(topology.shape(), std::move(ranks)),
                        builder.shape, builder.placements, builder.lengths);
  write(target, ShardView{mirrored, local});
}

ShardTensor flip(const ShardTensor& x, const Dims& dims) {
  const OperatorCall call("flip", x);
  return call.in_place_of_view(dispatch(Flip(checked_dims(dims, x.ndim())), x));
}

}  // namespace shardtensor
