#include "shardtensor/ops/ordering/line_choice.h"

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/indexing/index_lists.h"
#include "shardtensor/ops/indexing/row_selection.h"
#include "shardtensor/planner/sharding/solver.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

// Returns where each of this rank's `indices` under `chosen` lies among the elements of the ranks
// that share its line of `source`.
std::vector<RowAddress> addresses_of_chosen(const ShardSpec& source, const ShardSpec& chosen,
                                            int dim, const ShardTensor& indices) {
  const std::vector<int64_t> own = own_indices(indices, chosen);
  const Shape shape = chosen.local_box().shape;
  const int64_t inner = compact_strides(shape)[dim];
  const Starts starts = starts_of(source.layout().piece_lengths(dim));
  HolderFinder holder_of(starts);
  std::vector<RowAddress> addresses;
  addresses.reserve(own.size());
  for (int64_t outer = 0; addresses.size() < own.size(); ++outer) {
    for (int64_t place = 0; place < shape[dim]; ++place) {
      for (int64_t offset = 0; offset < inner; ++offset) {
        const int64_t index = own[addresses.size()];
        const int64_t holder = holder_of(index);
        const int64_t length = starts[holder + 1] - starts[holder];
        addresses.push_back({holder, (outer * length + index - starts[holder]) * inner + offset});
      }
    }
  }
  return addresses;
}

// This primitive copies the chosen elements out of a tensor or, as the adjoint, into zeros.
class MoveChosen final : public LinearPrimitive {
 public:
  // The axes that cut the source cut the chosen elements too, so that only one rank puts each back.
  MoveChosen(const ShardSpec& source, int dim, const ShardTensor& indices, bool is_adjoint)
      : source_(source),
        chosen_(SpecBuilder(source).resize(dim, indices.shape()[dim]).spec()),
        choice_(hash_of("Choice", dim, lineage_of(indices))),
        is_adjoint_(is_adjoint) {
    permit_row_exchange(source, dim);
    const LineageScope scope(&source.mesh().state(), choice_);
    routes_ = std::make_shared<const RowRoutes>(source.mesh(), cutting_axes(source.layout(), dim),
                                                addresses_of_chosen(source, chosen_, dim, indices),
                                                source.layout().fingerprint());
  }

  uint64_t hash() const override { return hash_of("MoveChosen", choice_, is_adjoint_); }

  Tensors evaluate(Inputs inputs) const override {
    const DType dtype = inputs[0].dtype();
    const Tensor part = reshard_if_needed(inputs[0], is_adjoint_ ? chosen_ : source_).local();
    const ShardTensor result =
        is_adjoint_ ? zeros(source_, dtype) : allocate(operation(), chosen_, dtype);
    if (!result.mesh().is_member()) return {result};
    const Tensor from = reshaped(part, {part.numel()});
    const Tensor to = reshaped(result.local(), {result.local().numel()});
    is_adjoint_ ? routes_->sum_into(to, from, 0) : routes_->fetch(to, from, 0);
    return {result};
  }

  Tensors vjp(const BackwardContext& context) const override {
    MoveChosen adjoint = *this;
    adjoint.is_adjoint_ = !is_adjoint_;
    return {dispatch(adjoint, context.gradient())};
  }

 private:
  ShardSpec source_;
  ShardSpec chosen_;
  uint64_t choice_;
  bool is_adjoint_;
  std::shared_ptr<const RowRoutes> routes_;
};

}  // namespace

ShardTensor take_chosen(const ShardSpec& source, int dim, const ShardTensor& indices,
                        const ShardTensor& x) {
  return dispatch(MoveChosen(source, dim, indices, /*is_adjoint=*/false), x);
}

ShardTensor put_chosen(const ShardSpec& source, int dim, const ShardTensor& indices,
                       const ShardTensor& chosen) {
  return dispatch(MoveChosen(source, dim, indices, /*is_adjoint=*/true), chosen);
}

}  // namespace shardtensor::internal
