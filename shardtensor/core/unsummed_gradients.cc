#include "shardtensor/core/unsummed_gradients.h"

#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/elementwise.h"

namespace shardtensor::internal {
namespace {

DType dtype_to_add_in(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

}  // namespace

ShardTensor accumulator_from(const ShardTensor& term) {
  const OperatorCall call("backward", term);
  return with_lineage(wrap(term.spec(), term.local().astype(dtype_to_add_in(term.dtype()))),
                      lineage_of(term));
}

void add_own_part(const ShardTensor& total, const ShardTensor& term) {
  const OperatorCall call("backward", total);
  const TensorState& state = *total.shared_state();
  state.storage().begin_write(call.name());
  state.lineage.note_write(hash_of("add_own_part", lineage_of(total), lineage_of(term)));
  apply(Function::kAdd, dtype_to_add_in(total.dtype()), total.local(),
        {total.local(), term.local()});
}

void add_unsummed(GradientSlot& slot, const ShardTensor& term) {
  const auto total = std::ranges::find(slot.unsummed, term.spec(), &ShardTensor::spec);
  if (total != slot.unsummed.end()) return add_own_part(*total, term);
  slot.unsummed.push_back(accumulator_from(term));
}

void synchronize_gradient(GradientSlot& slot) {
  for (; !slot.unsummed.empty(); slot.unsummed.pop_back()) {
    const ShardTensor& term = slot.unsummed.back();
    const OperatorCall call("grad", term);
    if (slot.gradient.defined()) {
      add_own_part(slot.gradient, copy_as(term, slot.spec, term.dtype()));
    } else {
      slot.gradient = copy_as(term, slot.spec, slot.dtype);
    }
  }
}

}  // namespace shardtensor::internal
