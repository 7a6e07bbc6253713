#include "shardtensor/ops/creation/generate.h"

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/kernels/elementwise.h"

namespace shardtensor::internal {

namespace {

class Generate final : public Primitive {
 public:
  Generate(ShardSpec spec, DType dtype, uint64_t hash, Formula formula, const Shape& steps)
      : spec_(std::move(spec)),
        dtype_(dtype),
        hash_(hash),
        formula_(std::move(formula)),
        steps_(steps) {}

  uint64_t hash() const override { return hash_; }

  Tensors evaluate(Inputs /*inputs*/) const override {
    const ShardTensor result = allocate(operation(), spec_, dtype_);
    if (!spec_.mesh().is_member() || fill_if_identity(result)) return {result};
    const int64_t origin = dot(steps_, spec_.local_box().offset);
    for_each_slab(result.local(), [&](const Box& slab) {
      const Tensor values = formula_.evaluate(
          indices(slab.shape, origin + dot(steps_, slab.offset), steps_, result.device()));
      cast(result.local().region().subregion(slab), values.region());
    });
    return {result};
  }

  Tensors defer(Inputs /*inputs*/, LazyEvaluator& evaluator) const override {
    if (!evaluator.accepts(spec_)) return {};
    ExpressionGraph& graph = evaluator.graph();
    return {evaluator.result(
        graph.cast(formula_.defer(graph, graph.positions(steps_, spec_)), dtype_))};
  }

 private:
  ShardSpec spec_;
  DType dtype_;
  uint64_t hash_;
  Formula formula_;
  Shape steps_;
};

}  // namespace

ShardTensor generate(const ShardSpec& spec, DType dtype, uint64_t hash, const Formula& formula,
                     const Shape& steps) {
  return dispatch(
      Generate(spec, dtype, hash, formula, steps.empty() ? compact_strides(spec.shape()) : steps),
      Inputs());
}

}  // namespace shardtensor::internal
