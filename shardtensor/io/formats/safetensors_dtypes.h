#pragma once

#include <optional>
#include <string_view>

#include "shardtensor/base/dtype.h"

namespace shardtensor::internal {

struct SafetensorsDType {
  std::string_view name;
  uint64_t bits;
  std::optional<DType> ours = {};
};

/// These are the dtypes of safetensors 0.7. It has no complex128.
inline constexpr SafetensorsDType kSafetensorsDTypes[] = {{"BOOL", 8, DType::kBool},
                                                          {"I8", 8, DType::kInt8},
                                                          {"I16", 16, DType::kInt16},
                                                          {"I32", 32, DType::kInt32},
                                                          {"I64", 64, DType::kInt64},
                                                          {"U8", 8, DType::kUInt8},
                                                          {"U16", 16, DType::kUInt16},
                                                          {"U32", 32, DType::kUInt32},
                                                          {"U64", 64, DType::kUInt64},
                                                          {"F16", 16, DType::kFloat16},
                                                          {"BF16", 16, DType::kBFloat16},
                                                          {"F32", 32, DType::kFloat32},
                                                          {"F64", 64, DType::kFloat64},
                                                          {"C64", 64, DType::kComplex64},
                                                          {"F4", 4},
                                                          {"F6_E2M3", 6},
                                                          {"F6_E3M2", 6},
                                                          {"F8_E4M3", 8},
                                                          {"F8_E5M2", 8},
                                                          {"F8_E8M0", 8}};

/// Returns the row for a name or for one of our dtypes, or null if there is none.
inline const SafetensorsDType* find_safetensors_dtype(std::string_view name) {
  for (const SafetensorsDType& row : kSafetensorsDTypes) {
    if (row.name == name) return &row;
  }
  return nullptr;
}

inline const SafetensorsDType* find_safetensors_dtype(DType dtype) {
  for (const SafetensorsDType& row : kSafetensorsDTypes) {
    if (row.ours == dtype) return &row;
  }
  return nullptr;
}

}  // namespace shardtensor::internal
