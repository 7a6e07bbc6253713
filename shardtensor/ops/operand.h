#pragma once

#include <algorithm>
#include <complex>
#include <concepts>
#include <initializer_list>
#include <variant>
#include <vector>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor {
namespace internal {
struct Lender;
}  // namespace internal

/// An `Operand` is a `ShardTensor`, a `Tensor` or a number. A `Tensor` is the same on every rank,
/// is on the mesh's device, and gets no gradient. A number is *weak*, as in NumPy 2: it takes the
/// dtype of the tensors unless it is of a higher kind, so `x * 0.5` is float32 if `x` is.
class Operand {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Operand(ShardTensor tensor) : value_(std::move(tensor)) {}
  Operand(Tensor tensor) : value_(std::move(tensor)) {}
  template <std::convertible_to<Scalar> T>
  Operand(T number) : value_(Scalar(number)) {}
  // NOLINTEND(google-explicit-constructor)

  /// Each accessor returns null unless the operand is of that type.
  const ShardTensor* sharded() const {
    const auto* lent = std::get_if<const ShardTensor*>(&value_);
    return lent != nullptr ? *lent : std::get_if<ShardTensor>(&value_);
  }
  const Tensor* plain() const { return std::get_if<Tensor>(&value_); }
  const Scalar* number() const { return std::get_if<Scalar>(&value_); }

 private:
  friend struct internal::Lender;

  Operand(std::in_place_t /*tag*/, const ShardTensor* lent) : value_(lent) {}

  std::variant<ShardTensor, const ShardTensor*, Tensor, Scalar> value_;
};

/// Makes an operand that borrows its tensor, for use where the operand does not outlive the
/// argument.
struct internal::Lender {
  static Operand lend(const ShardTensor& tensor) { return {std::in_place, &tensor}; }
  template <typename T>
  static Operand lend(const T& value) {
    return value;
  }
};

/// Holds several operands, from a braced list or a vector.
struct Operands : std::vector<Operand> {
  Operands(std::initializer_list<Operand> operands) : std::vector<Operand>(operands) {}
  template <std::convertible_to<Operand> T>
  Operands(const std::vector<T>& operands)  // NOLINT(google-explicit-constructor)
      : std::vector<Operand>(operands.begin(), operands.end()) {}
};

/// Names one dimension or several, counted from the end if negative. The default, or `{}`, means
/// all dimensions, and an empty vector means none.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<Shape::Value> dims) : is_all_(false) {
    for (const Shape::Value dim : dims) add(dim);
  }
  // NOLINTBEGIN(google-explicit-constructor)
  template <std::integral T>
  Dims(T dim) : is_all_(false) {
    add(dim);
  }
  template <std::integral T>
  Dims(const std::vector<T>& dims) : is_all_(false) {
    for (const T dim : dims) add(dim);
  }
  // NOLINTEND(google-explicit-constructor)

  bool is_all() const { return is_all_; }
  const std::vector<int>& listed() const { return listed_; }

 private:
  void add(Shape::Value dim) {
    listed_.push_back(static_cast<int>(std::clamp<int64_t>(dim.value, INT32_MIN, INT32_MAX)));
  }

  std::vector<int> listed_;
  bool is_all_ = true;
};

/// Returns the dtype of arithmetic on these two, by NumPy's table. bfloat16 counts as float16 does,
/// and the two together give float32.
DType promote_types(DType a, DType b);

}  // namespace shardtensor
