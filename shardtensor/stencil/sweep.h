#pragma once

// A sweep turns a box of cells into `Rows`, each of which has constant steps in every field.

#include <absl/container/inlined_vector.h>
#include <absl/functional/function_ref.h>

#include <span>
#include <vector>

#include "shardtensor/stencil/cell_space.h"
#include "shardtensor/stencil/reductions.h"

namespace shardtensor::internal {

/// Says where this rank's part of a field is in memory.
struct FieldMemory {
  /// The field is aligned, and this rank is a member of the mesh. `local` is its part or a copy.
  FieldMemory(const KernelField& its_field, const Tensor& local);

  const KernelField* field;
  std::byte* data;
  int64_t item_bytes;
  int64_t component_step = 0;
  Shape strides;  ///< There is one for each dimension of the cells.
  /// This is the dot product of the `strides` with the global index of the element at `data`.
  int64_t origin = 0;
};

using RowVisitor = absl::FunctionRef<void(const Rows&)>;

/// Visits the cells of one kernel in the order that suits the memory of its first output. On the
/// CPU it works in tiles, on the rank's threads.
class Sweep {
 public:
  /// The arguments outlive this object. There is one memory for each field.
  Sweep(const CellSpace& space, std::span<const Parameter> parameters,
        std::span<const FieldMemory> memories, const RunningTotals& totals);

  /// Calls `visit` on rows that make up the selected cells within `box`, which this rank holds. A
  /// GPU is the thread's current one during that call.
  void run(const Box& box, RowVisitor visit) const;

 private:
  // A loop goes through `count` selected cells along one dimension, or along several that follow
  // each other in all fields. Cells that are `period` apart have constant steps between them.
  struct Loop {
    int dim = FieldDim::kBroadcast;
    int64_t count = 1;
    int64_t period = 1;
  };
  struct Nest;
  class TileWalker;

  Nest nest_of(const Box& box) const;
  bool continues(const Loop& inner, int dim) const;
  bool is_dense(const Loop& inner) const;

  const CellSpace& space_;
  std::span<const Parameter> parameters_;
  std::span<const FieldMemory> memories_;
  const RunningTotals& totals_;
  bool has_index_;
  bool may_join_dims_;  // This says whether one loop may go through several dimensions.
  bool may_stream_;
  bool prefetches_;
};

}  // namespace shardtensor::internal
