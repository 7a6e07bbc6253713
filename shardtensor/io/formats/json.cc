#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR || SHARDTENSOR_WITH_HDF5 || SHARDTENSOR_WITH_JSON

#include "shardtensor/io/formats/json.h"

#include <algorithm>
#include <cmath>

#include "shardtensor/io/errors.h"

namespace shardtensor::internal {
namespace {

// Returns whether `text` starts with an escaped surrogate whose second digit is among `digits`.
bool starts_with_surrogate(std::string_view text, std::string_view digits) {
  return text.size() >= 6 && (text.starts_with("\\ud") || text.starts_with("\\uD")) &&
         digits.find(text[3]) != std::string_view::npos;
}

}  // namespace

Json parse_object(std::string_view text, const std::string& name) {
  // The depth is limited because the JSON library recurses when it copies, compares and prints.
  constexpr int kMaxDepth = 64;
  std::string strict;
  int depth = 0;
  bool is_in_text = false;
  bool follows_first_half = false;
  while (!text.empty()) {
    // Python writes a byte that is not UTF-8 as the second half of a surrogate pair, with no first.
    if (is_in_text && starts_with_surrogate(text, "cdefCDEF") && !follows_first_half) {
      strict += "\\ufffd";
      text.remove_prefix(6);
      continue;
    }
    if (text[0] == '\\' || text[0] == '"')
      follows_first_half = starts_with_surrogate(text, "89abAB");
    size_t length = is_in_text && text[0] == '\\' ? 2 : 1;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!is_in_text && text.starts_with(word)) length = word.size();
    }
    is_in_text ^= text[0] == '"';
    if (!is_in_text)
      depth += text[0] == '[' || text[0] == '{' ? 1 : text[0] == ']' || text[0] == '}' ? -1 : 0;
    if (depth > kMaxDepth) fail_io("has JSON more than %d deep in %s; flatten it", kMaxDepth, name);
    const char* quote = length > 2 ? "\"" : "";
    strict.append(quote).append(text.substr(0, length)).append(quote);
    text.remove_prefix(std::min(length, text.size()));
  }
  try {
    Json value = Json::parse(strict);
    if (!value.is_object()) fail_io("has no JSON object in %s; write it again", name);
    return value;
  } catch (const Json::exception& error) {
    fail_io("has damaged JSON in %s (%s); write or copy it again", name, in_quotes(error.what()));
  }
}

void fail_field(const char* field, const Json& value, const char* wanted) {
  fail_io("has the %s %s, and needs %s", field, in_quotes(text_of(value)), wanted);
}

const Json& json_member(const Json& object, const char* name) {
  static const Json kAbsent;
  return object.is_object() && object.contains(name) ? object[name] : kAbsent;
}

std::string name_of(const Json& extension) {
  const Json& name = extension.is_string() ? extension : json_member(extension, "name");
  return name.is_string() ? name.get<std::string>() : text_of(extension);
}

Shape extents_in(const char* field, const Json& list) {
  const auto is_extent = [](const Json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX;
  };
  if (list.is_array() && list.size() > kMaxDims)
    fail_io("has more than %d dimensions; reshape it", kMaxDims);
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_extent))
    fail_field(field, list, "a list of whole numbers that are not negative");
  const Shape shape = list.get<std::vector<int64_t>>();
  check_shape("is absurdly large", shape, item_size(DType::kComplex128));
  return shape;
}

DType dtype_named(const std::string& name) {
  try {
    return parse_dtype(name);
  } catch (const Error&) {
    fail_io("holds elements that no dtype matches (%s); save booleans, or numbers of up to 64 bits",
            in_quotes(name));
  }
}

Json json_of_real(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "NaN" : value < 0 ? "-Infinity" : "Infinity";
}

Json json_of_number(const Scalar& number, DType dtype) {
  if (dtype == DType::kBool) return number.to<bool>("");
  if (dtype == DType::kUInt64) return number.to<uint64_t>("");
  if (!is_inexact(dtype)) return number.to<int64_t>("");
  return json_of_real(number.to<double>(""));
}

std::string text_of(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace shardtensor::internal

#endif
