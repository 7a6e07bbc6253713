#pragma once

// Classic NetCDF and NetCDF-4 share these rules, by which xarray presents texts and attributes.

#include <map>
#include <string>
#include <vector>

#include "shardtensor/io/formats/json.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {

/// An attribute with more values than this is listed as null.
inline constexpr int64_t kMaxAttributeValues = 1 << 20;

/// This attribute of a variable tells how its writer rounded it. xarray does not list it.
inline constexpr const char* kRoundingAttribute = "least_significant_digit";

struct NetcdfVariable {
  Shape shape = {};
  /// This is empty if the file does not name the variable's dimensions.
  std::vector<std::string> dimension_names = {};
  /// This says whether each element is one character.
  bool is_char = false;
  /// This says whether the characters along the last dimension form one text.
  bool joins_last_dimension = false;
};

/// Sets `joins_last_dimension` in the variables of one group, which are given by name. A dimension
/// counts characters if it has no coordinate variable, and is only ever the last one of chars.
void find_joined_dimensions(const std::map<std::string, NetcdfVariable*>& variables);

/// Throws if a variable has too many texts to read, or if its elements of `bytes_each` exceed
/// `kMaxTextBytes`.
void check_size_of_stored_texts(const NetcdfVariable& variable, int64_t bytes_each);

/// Describes the texts of `variable`.
TextArray texts_of_variable(const NetcdfVariable& variable, const std::string& format,
                            const Json& attributes, std::vector<std::string> texts);

/// Cuts all the characters of a char variable into its texts.
std::vector<std::string> joined_characters(const NetcdfVariable& variable,
                                           std::string_view characters);

}  // namespace shardtensor::internal
