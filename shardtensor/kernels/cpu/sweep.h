#pragma once

// The part of the loops of `map` and `stencil` that does not depend on the user's function.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "shardtensor/base/box.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// The output and the inputs of one sweep, together.
inline constexpr size_t kMaxOperands = 33;

/// Rows of cells, at the same places in every operand. Steps are in elements.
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
  int64_t planes;  ///< Of `count` rows each. 1 on the CPU.
  CUstream_st* stream;
  bool is_dense;      ///< Every step is 1.
  bool is_row_major;  ///< Every operand's stride along the last dimension is 1.
  std::array<Operand, kMaxOperands> operands;  ///< The output first.
};

/// A reference to a callable that takes `const Rows&`, plus perhaps more.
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

/// Covers `box` of the operands, which are of one shape and dtype, in the order that suits the
/// first one's memory. On a GPU, that is the thread's current one while `kernel` runs. With
/// `may_stream`, a large output is written past the cache.
void sweep(std::span<const Tensor* const> operands, const Box& box, bool may_stream,
           KernelRef<> kernel);

}  // namespace shardtensor::internal
