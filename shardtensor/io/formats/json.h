#pragma once

// Only a build with Zarr, HDF5 or JSON has the library that this header needs.

#include <nlohmann/json.hpp>
#include <string>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/scalar.h"
#include "shardtensor/base/shape.h"

namespace shardtensor::internal {

using Json = nlohmann::json;

/// Parses a JSON object of limited depth. The bare NaN and Infinity that Python writes become
/// strings. Errors call the text `name`.
Json parse_object(std::string_view text, const std::string& name);

/// Returns a member of an object, or JSON's null if it has no such member.
const Json& json_member(const Json& object, const char* name);
/// Returns the name of a Zarr extension, which is either a string or an object with a "name".
std::string name_of(const Json& extension);
Shape extents_in(const char* field, const Json& list);
DType dtype_named(const std::string& name);
[[noreturn]] void fail_field(const char* field, const Json& value, const char* wanted);

/// Returns a number as JSON. NaN and the infinities become strings.
Json json_of_real(double value);
/// Returns a number that is not complex as JSON, converted to `dtype`.
Json json_of_number(const Scalar& number, DType dtype);

/// Formats a value as JSON. Bytes that are not UTF-8 are replaced.
std::string text_of(const Json& value, int indent = -1);

}  // namespace shardtensor::internal
