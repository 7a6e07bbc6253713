#pragma once

// This header is the interface between the library and the loops that are compiled around a user's
// function.

#include <cstdint>
#include <optional>
#include <span>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/reduce_op.h"
#include "shardtensor/base/stream.h"
#include "shardtensor/stencil/offset_probe.h"

namespace shardtensor::internal {

/// Says what a kernel does with one of its parameters.
enum class Role : uint8_t {
  kRead,        ///< It gets a field's value at the cell.
  kReadAround,  ///< It reads a field through an `At`.
  kUpdate,      ///< It gets a field's value at the cell, and may change it.
  kWrite,       ///< It sets a field's value at the cell without reading it.
  kReduce,
  kIndex,
};

constexpr bool takes_field(Role role) { return role <= Role::kWrite; }
constexpr bool is_output(Role role) { return role == Role::kUpdate || role == Role::kWrite; }

/// Describes one parameter of a kernel.
struct Parameter {
  Role role;
  DType dtype;
  /// This counts a field's components, or the dimensions of an index. It is 0 if there are none.
  int count = 0;
  ReduceOp op = ReduceOp::kSum;
};

/// Describes rows of cells, and where they are in the memory of each parameter.
struct Rows {
  /// Steps are in elements. A reduction's elements are running totals.
  struct Operand {
    void* data;
    int64_t step;
    int64_t row_step;
    int64_t plane_step;
    int64_t component_step;
    /// On the CPU, a coarser field takes a `row_step` only at every `row_divisor` rows, and the
    /// first row is `row_phase` rows past such a step.
    int64_t row_divisor = 1;
    int64_t row_phase = 0;
    /// This is the distance from a cell to memory that will soon be needed for the first time.
    int64_t prefetch_bytes = 0;
  };
  /// This is the cells' global index along one dimension.
  struct Index {
    int64_t first;
    int64_t step;
    int64_t row_step;
    int64_t plane_step;
  };

  int64_t length;
  int64_t count;
  int64_t planes;  ///< Each plane has `count` rows. On the CPU there is one plane.
  /// A row is *dense* if its cells lie side by side in every field, and its indices fit in 32 bits.
  /// In a finer field they are then 2 apart. In a coarser one, pairs of cells share an element.
  bool is_dense;
  /// This says whether the rows run along the last dimension, and every field's stride there is 1.
  bool is_row_major;
  const Operand* operands;  ///< There is one for each parameter.
  const Index* indices;     ///< There is one for each dimension, if a parameter needs them.
  bool prefetches = false;  ///< This is set if the fields are too large for the nearer caches.
};

/// Tells the loops about the inputs' halos, and selects the loop to run. The CPU runs the unchecked
/// loops unless `stray` or `probed` is set.
struct LoopRequest {
  const Reach* reaches = nullptr;  ///< There is one for each `At`.
  /// The checked loop stops at the first cell with a stray read, and describes that here.
  StrayRead* stray = nullptr;
  /// If this is set, the checked loop stores nothing.
  bool is_dry_run = false;
  /// The probe runs the function for the first cell, and stores one result for each `At` here.
  ProbedOffsets* probed = nullptr;
  /// The probe sets this if the function has no side effects.
  bool is_pure = false;

  CUstream_st* stream = nullptr;
  /// A GPU that meets a stray read stores 1 more than the input's position here.
  volatile int* gpu_report = nullptr;
  /// Each GPU thread has running totals of its own, so a reduction allows only this many threads.
  int64_t most_threads = INT64_MAX;
};

/// Refers to the loops of one device.
struct RowKernel {
  void operator()(const Rows& rows, LoopRequest& request) const { run(function, rows, request); }

  void (*run)(void* function, const Rows& rows, LoopRequest& request);
  void* function;
};

/// Holds all that the library knows of a user's function.
struct CellKernel {
  std::span<const Parameter> parameters;
  RowKernel on_cpu;
  std::optional<RowKernel> on_gpu;
  /// This is a hash of the function's type, for the lineage of the results.
  uint64_t function_hash;
};

}  // namespace shardtensor::internal
