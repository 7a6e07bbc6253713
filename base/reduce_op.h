#pragma once

#include <cstdint>
#include <string>

namespace shardtensor {

/// How values combine. Integers wrap, NaN wins `kMin` and `kMax`, complex numbers order by their
/// real and then their imaginary part, and for bool a sum is "or" and a product is "and".
enum class ReduceOp : uint8_t { kSum, kProduct, kMin, kMax };

inline std::string to_string(ReduceOp op) {
  switch (op) {
    case ReduceOp::kSum:
      return "sum";
    case ReduceOp::kProduct:
      return "product";
    case ReduceOp::kMin:
      return "min";
    case ReduceOp::kMax:
      break;
  }
  return "max";
}

}  // namespace shardtensor
