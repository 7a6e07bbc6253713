#include "shardtensor/ops/creation/generate.h"

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/kernels/elementwise.h"

namespace shardtensor::internal {

namespace {

// This primitive has no inputs, so it is never recorded and need not own its function.
class Generate final : public Primitive {
 public:
  Generate(ShardSpec spec, DType dtype, uint64_t hash, absl::FunctionRef<Tensor(const Tensor&)> fn,
           const Shape& steps)
      : spec_(std::move(spec)), dtype_(dtype), hash_(hash), fn_(fn), steps_(steps) {}

  uint64_t hash() const override { return hash_; }

  Tensors evaluate(Inputs /*inputs*/) const override {
    const ShardTensor result = allocate(operation(), spec_, dtype_);
    if (!spec_.mesh().is_member() || fill_if_identity(result)) return {result};
    const int64_t origin = dot(steps_, spec_.local_box().offset);
    for_each_slab(result.local(), [&](const Box& slab) {
      const Tensor values =
          fn_(indices(slab.shape, origin + dot(steps_, slab.offset), steps_, result.device()));
      cast(result.local().region().subregion(slab), values.region());
    });
    return {result};
  }

 private:
  ShardSpec spec_;
  DType dtype_;
  uint64_t hash_;
  absl::FunctionRef<Tensor(const Tensor&)> fn_;
  Shape steps_;
};

}  // namespace

ShardTensor generate(const ShardSpec& spec, DType dtype, uint64_t hash,
                     absl::FunctionRef<Tensor(const Tensor&)> fn, const Shape& steps) {
  return dispatch(
      Generate(spec, dtype, hash, fn, steps.empty() ? compact_strides(spec.shape()) : steps),
      Inputs());
}

}  // namespace shardtensor::internal
