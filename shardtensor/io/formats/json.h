#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/shape.h"

namespace shardtensor::internal {

using Json = nlohmann::json;

/// An object of limited depth. Python's bare NaN and Infinity become texts. `name` is for errors.
Json parse_object(std::string_view text, const std::string& name);

/// Null if there is none such.
const Json& field_of(const Json& object, const char* name);
/// A text, or the "name" of an object.
std::string name_of(const Json& extension);
Shape extents_in(const char* field, const Json& list);
DType dtype_named(const std::string& name);
[[noreturn]] void fail_field(const char* field, const Json& value, const char* wanted);

/// Bytes that are not UTF-8 are replaced.
std::string text_of(const Json& value, int indent = -1);

}  // namespace shardtensor::internal
