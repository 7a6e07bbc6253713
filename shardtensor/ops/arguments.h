#pragma once

// This file declares the checks and conversions that operators share.

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/ops/operand.h"

namespace shardtensor::internal {

/// Totals and positions are computed in this dtype.
inline constexpr DType kWide = DType::kFloat64;

/// Returns the mesh of the first `ShardTensor`. Throws in the name of `name` if there is none.
const DeviceMesh& mesh_among(const char* name, std::span<const Operand* const> operands);

/// Returns the operand as a `ShardTensor`. A `Tensor` or a number becomes a replicated one.
ShardTensor on_mesh(const char* name, const Operand& operand, const DeviceMesh& mesh);
/// Does the same for several operands, and applies `autocast` if `name` is among its operators.
std::vector<ShardTensor> on_one_mesh(const char* name, std::span<const Operand> operands);
/// Returns the only operand of a call. Throws in the name of `name` unless it is a `ShardTensor`.
inline const ShardTensor& only_tensor(const char* name, const Operand& operand) {
  mesh_among(name, std::array{&operand});
  return *operand.sharded();
}

/// Holds operands on one mesh. The optional ones may be left out, or be undefined `ShardTensor`s.
struct SomeOperands {
  SomeOperands(const char* name, std::vector<Operand> required,
               const std::vector<std::optional<Operand>>& optional);

  /// Returns an operand, which is undefined if it was left out.
  const ShardTensor& operator[](int index) const { return all[index]; }

  std::vector<ShardTensor> given;
  std::vector<ShardTensor> all;
};

/// Returns the promoted dtype of the operands. Numbers count as weak.
DType result_type(std::span<const Operand* const> operands);
DType result_type(std::span<const ShardTensor> tensors);

/// Returns whether a value of `from` may be stored as `to`: its kind is no higher among bool,
/// integer, floating-point and complex.
bool is_storable(DType from, DType to);

/// Returns float64 for bools and integers, and any other dtype unchanged.
inline DType inexact_dtype(DType dtype) { return is_inexact(dtype) ? dtype : DType::kFloat64; }
/// Returns float32 for a 16-bit float, and any other dtype unchanged.
inline DType at_least_single(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

// The functions below run inside an `OperatorCall`.

template <typename... Args>
[[noreturn]] void throw_invalid_argument(const absl::FormatSpec<Args...>& format,
                                         const Args&... args) {
  fail_operands(absl::StrFormat(format, args...));
}

inline int checked_dim(int dim, int ndim) { return normalize_dim(operation(), dim, ndim); }
/// Returns the dimensions in the given order, counted from the start. Throws if one is out of range
/// or repeated.
std::vector<int> checked_dims(const Dims& dims, int ndim);

/// Returns the promoted dtype of the tensors, or float64 if that is exact. Throws if it is complex.
DType real_result_type(std::span<const ShardTensor> tensors);

bool broadcasts_to(const Shape& shape, const Shape& target);

// These two are differentiable, and return `x` itself if there is nothing to do.

ShardTensor converted_to(const ShardTensor& x, DType dtype);
ShardTensor conjugated(const ShardTensor& x);

}  // namespace shardtensor::internal
