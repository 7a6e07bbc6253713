#pragma once

// Checks and conversions that operators share.

#include <optional>
#include <span>
#include <vector>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/ops/operand.h"

namespace shardtensor::internal {

/// What totals and positions are computed in.
inline constexpr DType kWide = DType::kFloat64;

/// The mesh of the first `ShardTensor`. Throws in the name of `name` if there is none.
const DeviceMesh& mesh_among(const char* name, std::span<const Operand* const> operands);

/// A `Tensor` or a number as a replicated tensor.
ShardTensor on_mesh(const char* name, const Operand& operand, const DeviceMesh& mesh);
std::vector<ShardTensor> on_one_mesh(const char* name, std::span<const Operand> operands);

/// Operands on one mesh, of which the last may be left out, or be undefined `ShardTensor`s.
struct SomeOperands {
  SomeOperands(const char* name, std::vector<Operand> required,
               const std::vector<std::optional<Operand>>& optional);

  /// Undefined for one that is left out.
  const ShardTensor& operator[](int index) const { return all[index]; }

  std::vector<ShardTensor> given;
  std::vector<ShardTensor> all;
};

/// The promotion of all their dtypes, with numbers as weak.
DType result_type(std::span<const Operand* const> operands);
DType result_type(std::span<const ShardTensor> tensors);

/// Whether a value of `from` may be stored as `to`: its kind is no higher among bool, integer,
/// floating-point and complex.
bool is_storable(DType from, DType to);

/// Float64 for bools and integers.
inline DType inexact_dtype(DType dtype) { return is_inexact(dtype) ? dtype : DType::kFloat64; }
/// Float32 for a half.
inline DType at_least_single(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

// The rest run inside an `OperatorCall`.

template <typename... Args>
[[noreturn]] void throw_invalid_argument(const absl::FormatSpec<Args...>& format,
                                         const Args&... args) {
  fail_operands(absl::StrFormat(format, args...));
}

inline int checked_dim(int dim, int ndim) { return normalize_dim(operation(), dim, ndim); }
/// In their order. Throws if one is repeated.
std::vector<int> checked_dims(const Dims& dims, int ndim);

/// The inexact dtype of their promotion. Throws if that is complex.
DType real_result_type(std::span<const ShardTensor> tensors);

bool broadcasts_to(const Shape& shape, const Shape& target);

// Differentiable, and `x` itself where there is nothing to do.

ShardTensor converted_to(const ShardTensor& x, DType dtype);
ShardTensor conjugated(const ShardTensor& x);

}  // namespace shardtensor::internal
