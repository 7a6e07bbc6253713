#pragma once

#include <initializer_list>
#include <span>

#include "shardtensor/base/export.h"
#include "shardtensor/kernels/portable/function.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {

/// An argument is an operand of a kernel: a tensor on the kernel's device, or a value. It lives for
/// one call.
class Argument {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Argument(const Tensor& tensor) : tensor_(&tensor) {}
  Argument(const Scalar& value) : value_(value) {}
  template <typename T>
    requires std::is_arithmetic_v<T>
  Argument(T value) : value_(value) {}
  // NOLINTEND(google-explicit-constructor)

  const Tensor* tensor() const { return tensor_; }
  const Scalar& value() const { return value_; }
  Region region() const {
    return tensor_ != nullptr ? tensor_->region()
                              : compact_region(value_.data(), value_.dtype(), {});
  }

 private:
  const Tensor* tensor_ = nullptr;
  Scalar value_;
};

/// Sets `out` to the function of the operands, which broadcast to it, computed as `dtype`.
/// Operands and `out` may be of any dtypes, and an operand may be `out` itself.
void apply(Function function, DType dtype, const Tensor& out, std::span<const Argument> operands);

inline void apply(Function function, DType dtype, const Tensor& out,
                  std::initializer_list<Argument> operands) {
  apply(function, dtype, out, std::span(operands));
}

/// Works as `apply` does, into a new tensor of `dtype`, or of bool for a predicate. At least one
/// operand is a tensor.
SHARDTENSOR_EXPORT Tensor applied(Function function, DType dtype,
                                  std::initializer_list<Argument> operands);

/// Returns an int64 tensor whose element at `index` is `first + dot(index, steps)`.
Tensor indices(const Shape& shape, int64_t first, const Shape& steps, Device device);

/// Calls `fn` on boxes that make up a tensor, small enough for temporaries to stay in cache.
void for_each_slab(const Tensor& tensor, absl::FunctionRef<void(const Box&)> fn);

}  // namespace shardtensor::internal
