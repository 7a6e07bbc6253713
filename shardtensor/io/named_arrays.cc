#include "shardtensor/io/named_arrays.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <set>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/texts.h"

namespace shardtensor::internal {
namespace {

constexpr size_t kMaxMemberKeyBytes = 255;
constexpr int kMaxAttributeListDepth = 32;

// XML forbids U+FFFE and U+FFFF, so those count as invalid too.
bool is_writable_utf8(const std::string& text) {
  return is_valid_utf8(text) && text.find("\uFFFE") == std::string::npos &&
         text.find("\uFFFF") == std::string::npos;
}

void check_attribute_value(const std::string& name, const AttributeValue& value, int depth) {
  if (!is_writable_utf8(value.text()))
    fail_argument("cannot have the attribute %s, whose text is not UTF-8; convert it",
                  in_quotes(name));
  if (depth > kMaxAttributeListDepth)
    fail_argument("cannot have the attribute %s, whose lists are more than %d deep; flatten it",
                  in_quotes(name), kMaxAttributeListDepth);
  for (const AttributeValue& item : value.items()) check_attribute_value(name, item, depth + 1);
}

// Returns what an attribute that readers interpret has to be, or null if `value` will do.
const char* unmet_attribute_rule(const std::string& name, const AttributeValue& value) {
  const auto is_number = [](const AttributeValue& item) {
    return item.kind() == AttributeValue::Kind::kNumber;
  };
  if (name.starts_with("shardtensor_")) return "left to the library";
  if (name == "coordinates" && value.kind() != AttributeValue::Kind::kText) return "a text";
  if ((name == "_FillValue" || name == "scale_factor" || name == "add_offset") && !is_number(value))
    return "a number";
  if (name == "missing_value" && (value.kind() == AttributeValue::Kind::kText ||
                                  !std::ranges::all_of(value.items(), is_number)))
    return "one or more numbers";
  return nullptr;
}

}  // namespace

void check_written_name(const char* what, const std::string& name) {
  if (name.empty() || member_key(name).size() > kMaxMemberKeyBytes || !is_writable_utf8(name) ||
      std::ranges::any_of(name, absl::ascii_iscntrl)) {
    fail_argument(
        "cannot have %s named %s; give 1 to %d bytes of UTF-8, with no control characters", what,
        in_quotes(name), kMaxMemberKeyBytes);
  }
}

void check_dimension_names(const std::vector<std::string>& names) {
  std::set<std::string> keys;
  for (const std::string& name : names) {
    check_written_name("a dimension", name);
    if (!keys.insert(member_key(name)).second)
      fail_argument("cannot have the dimension %s twice in one array; rename one", in_quotes(name));
  }
}

void check_written_attributes(const Attributes& attributes) {
  for (const auto& [name, value] : attributes) {
    check_written_name("an attribute", name);
    check_attribute_value(name, value, 0);
    if (const char* rule = unmet_attribute_rule(name, value))
      fail_argument("cannot have that attribute %s, which has to be %s; change or rename it",
                    in_quotes(name), rule);
  }
}

void check_named_arrays(const std::vector<NamedArray>& arrays, const DeviceMesh& mesh) {
  std::set<std::string> keys;
  for (const NamedArray& array : arrays) {
    const std::string name = in_quotes(array.name);
    check_written_name("an array", array.name);
    if (!keys.insert(member_key(array.name)).second)
      fail_argument("cannot have two arrays named %s; rename one", name);
    if (!array.values.defined())
      fail_argument("cannot have %s, which is undefined; pass a tensor", name);
    if (array.values.mesh() != mesh) {
      fail_argument("cannot have %s, which is on %s and not on %s; redistribute it", name,
                    to_string(array.values.mesh()), to_string(mesh));
    }
    if (!array.dimensions.empty() && std::ssize(array.dimensions) != array.values.ndim()) {
      fail_argument("cannot have the dimensions %s for %s of shape %s; give one name for each",
                    quoted_list(array.dimensions), name, to_string(array.values.shape()));
    }
    check_dimension_names(array.dimensions);
    check_written_attributes(array.attributes);
  }
}

std::string member_key(const std::string& name) {
  const bool is_reserved = name.starts_with('.') || name.starts_with("__") || name == "zarr.json";
  std::string key;
  for (const char letter : name) {
    key += letter == '/' || letter == '\\' || (is_reserved && key.empty())
               ? absl::StrFormat("%%%02X", static_cast<unsigned char>(letter))
               : std::string(1, letter);
  }
  return key;
}

std::string describe_layouts(const std::vector<NamedArray>& arrays) {
  std::string text;
  for (const NamedArray& array : arrays) {
    absl::StrAppendFormat(&text, "\n%s(%s): %s", array.name, absl::StrJoin(array.dimensions, ", "),
                          array.values.defined() ? to_string(array.values) : "undefined");
  }
  return text;
}

std::map<std::string, ShardTensor> tensors_by_name(const std::vector<NamedArray>& arrays) {
  std::map<std::string, ShardTensor> tensors;
  for (const NamedArray& array : arrays) tensors[array.name] = array.values;
  return tensors;
}

std::vector<NamedArray> joined_arrays(std::vector<NamedArray> first,
                                      const std::vector<NamedArray>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace shardtensor::internal
