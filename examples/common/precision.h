#pragma once

#include <string>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/util/fail.h"

namespace examples {

/// The value of --dtype, for the examples that train.
inline shardtensor::DType parse_precision(const std::string& name) {
  if (name != "float32" && name != "float64")
    shardtensor::internal::fail_argument("--dtype is \"%s\"; give float32 or float64", name);
  return shardtensor::internal::parse_dtype(name);
}

}  // namespace examples
