#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/kernels/rows.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/indexing.h"
#include "shardtensor/ops/indexing/index_lists.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

class OneHot final : public Primitive {
 public:
  OneHot(ShardSpec spec, DType dtype) : spec_(std::move(spec)), dtype_(dtype) {}

  uint64_t hash() const override { return hash_of("OneHot", spec_.shape(), dtype_); }

  Tensors evaluate(Inputs inputs) const override {
    const int last = inputs[0].ndim();
    const ShardSpec list =
        SpecBuilder(spec_).partial_to_replicate().unshard(last, Replicate()).remove(last).spec();
    std::vector<int64_t> ones =
        checked_indices(inputs[0], list, spec_.shape()[last], NegativeIndices::kRefuse);
    ShardTensor result = zeros(spec_, dtype_);
    if (!result.mesh().is_member() || fill_if_identity(result)) return {std::move(result)};

    // Each class that this rank has turns into a position in its shard, and the others are dropped.
    const Box own = spec_.local_box();
    const int64_t width = own.shape[last];
    int64_t count = 0;
    for (int64_t row = 0; row < std::ssize(ones); ++row) {
      const int64_t column = ones[row] - own.offset[last];
      if (column >= 0 && column < width) ones[count++] = row * width + column;
    }
    ones.resize(count);
    const Tensor one = Tensor::empty({}, dtype_, result.device());
    one.fill(1);
    RowMap(std::move(ones))
        .put(reshaped(result.local(), {own.shape.numel()}), expanded(one, {count}), 0);
    return {std::move(result)};
  }

 private:
  ShardSpec spec_;
  DType dtype_;
};

}  // namespace

ShardTensor one_hot(const ShardTensor& indices, int64_t classes, const OneHotOptions& options) {
  const OperatorCall call("one_hot", indices);
  if (classes < 1)
    throw_invalid_argument("there cannot be %d classes; pass their number, which is not inferred",
                           classes);
  SpecBuilder builder(resolved_spec(indices));
  builder.shape.push_back(classes);
  builder.lengths.emplace_back();
  return one_hot(indices, builder.spec(), options);
}

ShardTensor one_hot(const Operand& indices, const ShardSpec& spec, const OneHotOptions& options) {
  const ShardTensor classes = on_mesh("one_hot", indices, spec.mesh());
  const OperatorCall call("one_hot", classes);
  require_integer_indices("the indices", classes);
  if (classes.mesh() != spec.mesh() || spec.shape().size() != classes.ndim() + 1 ||
      without_dim(spec.shape(), classes.ndim()) != classes.shape()) {
    throw_invalid_argument(
        "%s has to be on the mesh of the indices, and to have their shape followed by the classes",
        to_string(spec));
  }
  return dispatch(OneHot(spec, options.dtype), classes);
}

}  // namespace shardtensor
