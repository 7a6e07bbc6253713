#pragma once

// This is the part of the loops of `map` and `stencil` that does not depend on the user's function.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "shardtensor/base/box.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// One sweep has at most this many operands, counting its output and its inputs.
inline constexpr size_t kMaxOperands = 33;

/// This struct describes rows of cells, at the same positions in every operand. Steps are in
/// elements.
struct Rows {
  struct Operand {
    void* data;
    int64_t row_step;
    int64_t step;
    int64_t plane_step;

    template <typename T>
    T* row(int64_t index) const {
      return static_cast<T*>(data) + index * row_step;
    }
  };

  int64_t count;
  int64_t length;
  int64_t planes;  ///< Each plane has `count` rows. On the CPU there is one plane.
  CUstream_st* stream;
  bool is_dense;      ///< This says whether every operand's `step` is 1.
  bool is_row_major;  ///< This says whether every operand's stride along the last dimension is 1.
  std::array<Operand, kMaxOperands> operands;  ///< The output comes first.
};

/// A `KernelRef` refers to a callable that takes `const Rows&` and any `Extra` arguments.
template <typename... Extra>
class KernelRef {
 public:
  template <typename Fn>
  explicit KernelRef(const Fn& fn)
      : callable_(&fn), call_([](const void* callable, const Rows& rows, Extra... extra) {
          (*static_cast<const Fn*>(callable))(rows, extra...);
        }) {}

  void operator()(const Rows& rows, Extra... extra) const { call_(callable_, rows, extra...); }

 private:
  const void* callable_;
  void (*call_)(const void*, const Rows&, Extra...);
};

/// Runs `kernel` over `box` of the operands, which have one shape and dtype, in the order that
/// suits the first operand's memory. If they are on a GPU, that GPU is the thread's current one
/// while `kernel` runs. With `may_stream`, a large output bypasses the cache.
void sweep(std::span<const Tensor* const> operands, const Box& box, bool may_stream,
           KernelRef<> kernel);

}  // namespace shardtensor::internal
