#pragma once

#include <memory>

#include "shardtensor/base/dtype.h"

namespace shardtensor {

namespace internal {
struct AutocastState;
struct TangentLevel;
}  // namespace internal

// Each guard applies to its thread for as long as it lives, and is named like std::lock_guard.
// NOLINTBEGIN(readability-identifier-naming)

/// Under this guard, operators record nothing for `backward`, and may write to leaves, as an
/// optimiser does. Inside a `jvp`, their results have no tangents either.
class no_grad {
 public:
  [[nodiscard]] no_grad();
  no_grad(const no_grad&) = delete;
  no_grad& operator=(const no_grad&) = delete;
  ~no_grad();

 private:
  bool was_recording_;
  internal::TangentLevel* tangent_level_;
};

/// Under this guard, an operator that would send elements between ranks throws instead, on every
/// rank and before it sends any. Calls whose purpose is to move data, such as `redistribute` and
/// halo exchanges, work.
class no_communication {
 public:
  [[nodiscard]] no_communication();
  no_communication(const no_communication&) = delete;
  no_communication& operator=(const no_communication&) = delete;
  ~no_communication();

 private:
  bool was_forbidden_;
};

/// Under this guard, products, convolutions and attention round their float32 operands to a 16-bit
/// dtype, and give that dtype. Norms, softmax and losses of 16-bit floats give float32. `backward`
/// is not affected. An operand's 16-bit copy is kept until it changes or the guard ends.
class autocast {
 public:
  /// `dtype` is bfloat16 or float16, or float32 to turn an enclosing guard off. Throws for any
  /// other.
  [[nodiscard]] explicit autocast(DType dtype);
  autocast(const autocast&) = delete;
  autocast& operator=(const autocast&) = delete;
  ~autocast();

 private:
  const internal::AutocastState* outer_;
  std::unique_ptr<const internal::AutocastState> state_;
};

// NOLINTEND(readability-identifier-naming)

}  // namespace shardtensor
