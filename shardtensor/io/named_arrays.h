#pragma once

// These functions check the names, attributes and tensors that a user gives for any format.

#include <map>
#include <string>
#include <vector>

#include "shardtensor/io/arrays.h"

namespace shardtensor::internal {

/// Throws unless `name` is one line of UTF-8, which JSON, XML and a path can all hold. The message
/// calls it the name of `what`, such as "an array".
void check_written_name(const char* what, const std::string& name);
/// Throws unless the dimensions have such names, which differ.
void check_dimension_names(const std::vector<std::string>& names);
/// Throws unless the attributes can be stored, and leave the file readable for xarray.
void check_written_attributes(const Attributes& attributes);
/// Makes the checks above on each array, and throws unless all are on `mesh` and their names
/// differ.
void check_named_arrays(const std::vector<NamedArray>& arrays, const DeviceMesh& mesh);

/// Returns `name` with %XX in place of each byte that would keep it from naming a member of a Zarr
/// group: slashes, backslashes, and the first byte of a name that Zarr reserves.
std::string member_key(const std::string& name);

/// Describes the names and layouts, for ranks to compare. It accepts undefined tensors.
std::string describe_layouts(const std::vector<NamedArray>& arrays);

std::map<std::string, ShardTensor> tensors_by_name(const std::vector<NamedArray>& arrays);

/// Returns the arrays of `first`, and then those of `second`.
std::vector<NamedArray> joined_arrays(std::vector<NamedArray> first,
                                      const std::vector<NamedArray>& second);

}  // namespace shardtensor::internal
