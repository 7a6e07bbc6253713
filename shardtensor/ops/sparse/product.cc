#include "shardtensor/ops/sparse/product.h"

#include <array>
#include <utility>

#include "shardtensor/core/align.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/derivatives.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

// The sum of y[i] * a[i, j] * x[j] over all entries has three factors. This primitive takes two of
// them, and gives what multiplies the third. That is the product for y, the transposed product for
// x, and the gradient of the values for a. So the derivatives of each are the other two.
class SparseContraction final : public Primitive {
 public:
  enum Factor : uint8_t { kValues, kByRow, kByColumn };

  // The inputs are the factors other than `result`, in this order.
  SparseContraction(std::shared_ptr<const SparsePattern> pattern, Factor result)
      : pattern_(std::move(pattern)), result_(result) {}

  uint64_t hash() const override {
    return hash_of("SparseContraction", result_, pattern_->lineage());
  }

  Tensors evaluate(Inputs inputs) const override {
    const RowSpecs::Pair specs = pattern_->specs().like(inputs[1]);
    const std::array<const ShardSpec*, 3> spec_of = {&pattern_->stored_spec(), &specs.result,
                                                     &specs.source};
    const DType dtype = promote_types(inputs[0].dtype(), inputs[1].dtype());
    std::array<Tensor, 3> parts;
    for (int input = 0; input < 2; ++input) {
      const Factor factor = factor_of(input);
      parts[factor] =
          contiguous(as_dtype(reshard_if_needed(inputs[input], *spec_of[factor]).local(), dtype));
    }
    // Ranks that have different columns of the dense factors get terms of the values.
    ShardTensor result = allocate(
        operation(),
        result_ == kValues ? summed_over(*spec_of[kValues], specs.result) : *spec_of[result_],
        dtype);
    parts[result_] = result.local();
    if (result.mesh().is_member()) contract(parts[kValues], parts[kByRow], parts[kByColumn]);
    return {std::move(result)};
  }

  bool saves_input(int input, WantedInputs wanted) const override { return wanted[1 - input]; }

  Tensors vjp(const BackwardContext& context) const override {
    return context.for_each_wanted([&](int input) {
      std::array operands = {context.gradient(), conjugated(context.inputs[1 - input])};
      if (factor_of(1 - input) < result_) std::swap(operands[0], operands[1]);
      return dispatch(SparseContraction(pattern_, factor_of(input)), operands);
    });
  }

  Tensors jvp(const ForwardContext& context) const override { return multilinear_jvp(context); }

 private:
  Factor factor_of(int input) const {
    return static_cast<Factor>(input < result_ ? input : input + 1);
  }

  // The own block's work overlaps with the exchange of the ghosts' rows.
  void contract(const Tensor& values, const Tensor& by_row, const Tensor& by_column) const {
    const RowRoutes& routes = pattern_->ghosts();
    const auto& [own, ghost] =
        result_ == kByColumn ? pattern_->transposed_blocks() : pattern_->blocks();
    const Tensor ghost_values = values.slice(0, own.entries(), values.numel());
    RowTransfer ghosts = {room_for_rows(pattern_->ghost_count(), by_column, 0)};
    if (result_ == kByColumn) {
      ghost.multiply(ghosts.list, ghost_values, by_row);
      routes.start_sum(ghosts);
      own.multiply(by_column, values, by_row);
      return routes.finish_sum(ghosts, by_column);
    }
    routes.start_fetch(ghosts, by_column);
    result_ == kByRow ? own.multiply(by_row, values, by_column)
                      : own.sample(values, by_row, by_column);
    routes.finish_fetch(ghosts);
    if (result_ == kByRow) return ghost.multiply(by_row, ghost_values, ghosts.list);
    ghost.sample(ghost_values, by_row, ghosts.list);
    // The last stored value is the spare 0, which belongs to no entry.
    ghost_values.select(0, -1).fill(0);
  }

  std::shared_ptr<const SparsePattern> pattern_;
  Factor result_;
};

}  // namespace

ShardTensor sparse_product(const std::shared_ptr<const SparsePattern>& pattern,
                           const ShardTensor& stored, const ShardTensor& x, bool is_transposed) {
  using enum SparseContraction::Factor;
  permit_row_exchange(pattern->specs().lists().source, 0);
  return dispatch(SparseContraction(pattern, is_transposed ? kByColumn : kByRow),
                  std::array{stored, x});
}

}  // namespace shardtensor::internal
