#pragma once

// A field is *aligned* with the cells if each rank has all of it that the rank's own cells may use.
// The public `aligned_spec`, which makes such layouts, is defined with these functions.

#include "shardtensor/stencil/cell_space.h"

namespace shardtensor::internal {

/// Replaces each field that is not aligned by a copy that is. Collective if there is such a field.
void align_fields(CellSpace& space);

/// Stores the outputs that `align_fields` has replaced in the caller's tensors.
void store_copied_outputs(const CellSpace& space);

/// Returns whether `align_fields` has replaced the field.
inline bool is_copy(const KernelField& field) {
  return field.tensor.shared_state() != field.argument->tensor->shared_state();
}

}  // namespace shardtensor::internal
