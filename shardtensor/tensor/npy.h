#pragma once

#include <string>

#include "shardtensor/tensor/tensor.h"

namespace shardtensor {

/// Reads a NumPy file of any version, order and byte order into a row-major tensor. The call is
/// local: to make a failure reach every rank, call it within `World::agree`.
Tensor load_npy(const std::string& path);

/// Writes a NumPy file. If that fails, any file already at `path` stays as it was. NumPy has no
/// bfloat16, so convert that with `astype` first.
void save_npy(const std::string& path, const Tensor& tensor);

}  // namespace shardtensor
