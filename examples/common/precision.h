#pragma once

#include <string>

#include "examples/common/errors.h"
#include "shardtensor/base/dtype.h"

namespace examples {

/// Parses the value of --dtype, for the examples that train.
inline shardtensor::DType parse_precision(const std::string& name) {
  if (name != "float32" && name != "float64")
    fail_argument("--dtype is \"%s\"; give float32 or float64", name);
  return name == "float32" ? shardtensor::DType::kFloat32 : shardtensor::DType::kFloat64;
}

}  // namespace examples
