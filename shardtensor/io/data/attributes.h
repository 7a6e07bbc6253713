#pragma once

// In this file, `attributes` is the text of a JSON object, as a `StoredEntry` has it.

#include <string>
#include <vector>

#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

std::vector<std::string> attribute_names(const std::string& attributes);

/// Returns the attribute `name` if it is a text, and otherwise an empty one.
std::string attribute_text(const std::string& attributes, const std::string& name);

/// Converts the attribute `name`, which is a number or nested lists of numbers, to a tensor of
/// bool, int64 or float32. The result is undefined if there is no such attribute.
Tensor attribute_tensor(const std::string& attributes, const std::string& name);

}  // namespace shardtensor::internal
