#pragma once

// These functions make and read the JSON of the Zarr v3 groups that xarray opens. They need a build
// with Zarr.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/io/attribute_value.h"

namespace shardtensor::internal {

/// An array that is saved by itself has this name in its group.
inline constexpr const char* kLoneArrayKey = "data";

/// In a series, this names the first dimension of every field, and its coordinate.
inline constexpr const char* kSeriesTime = "time";

inline constexpr const char* kWrittenBySave = "save";
inline constexpr const char* kWrittenBySeries = "series";

/// A group whose zarr.json repeats that of each member. xarray reads only this file, and warns if a
/// group lacks those copies.
struct ConsolidatedGroup {
  /// This is the text of a JSON object.
  std::string attributes = "{}";
  /// These are the texts of the members' zarr.json, by their keys within the group.
  std::map<std::string, std::string> members = {};
  /// This is one of the two constants above if that call wrote all the members, and otherwise
  /// empty. It is kept in the consolidated metadata, where xarray does not show it, and from which
  /// other writers drop it when they change the group.
  std::string written_by = {};
  /// In a series, this describes what every step has.
  std::string step_description = {};
};

std::string format_consolidated(const ConsolidatedGroup& group);
/// Returns nothing unless `text` is such a group's zarr.json, and can be written again without
/// loss.
std::optional<ConsolidatedGroup> parse_consolidated(const std::string& text);

/// Returns the text of a JSON object, in which NaN and the infinities are strings.
std::string format_attributes(const Attributes& attributes);

using LengthsByDimension = std::map<std::string, int64_t>;

/// Returns the named dimensions in any zarr.json, even that of an array which cannot be read.
LengthsByDimension dimension_lengths_in(const std::string& text);

}  // namespace shardtensor::internal
