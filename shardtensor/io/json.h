#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace shardtensor::internal {

using Json = nlohmann::json;

/// An object of limited depth. Python's bare NaN and Infinity become texts. `name` is for errors.
Json parse_object(std::string_view text, const std::string& name);

/// Bytes that are not UTF-8 are replaced.
std::string text_of(const Json& value, int indent = -1);

}  // namespace shardtensor::internal
