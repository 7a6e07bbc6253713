#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR

#include "shardtensor/io/consolidated_group.h"

#include "shardtensor/io/errors.h"
#include "shardtensor/io/folder.h"
#include "shardtensor/io/formats/json.h"

namespace shardtensor::internal {
namespace {

Json json_of_attribute_value(const AttributeValue& value) {
  if (value.kind() == AttributeValue::Kind::kText) return value.text();
  if (value.kind() == AttributeValue::Kind::kList) {
    Json list = Json::array();
    for (const AttributeValue& item : value.items()) list.push_back(json_of_attribute_value(item));
    return list;
  }
  return json_of_number(value.number(), value.number().dtype());
}

// Returns JSON's null instead of throwing.
Json object_or_null(const std::string& text) {
  try {
    return parse_object(text, "zarr.json");
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

std::string format_consolidated(const ConsolidatedGroup& group) {
  Json copies = {{"kind", "inline"}, {"must_understand", false}, {"metadata", Json::object()}};
  for (const auto& [key, text] : group.members) copies["metadata"][key] = Json::parse(text);
  if (!group.written_by.empty()) copies["shardtensor"]["written_by"] = group.written_by;
  if (!group.step_description.empty()) copies["shardtensor"]["step"] = group.step_description;
  const Json root = {{"zarr_format", 3},
                     {"node_type", "group"},
                     {"attributes", Json::parse(group.attributes)},
                     {"consolidated_metadata", std::move(copies)}};
  std::string text = text_of(root, 2);
  if (std::ssize(text) > kMaxMetadataBytes / 2) text = text_of(root);
  if (std::ssize(text) > kMaxMetadataBytes) {
    fail_io(
        "would have %d bytes of metadata, over the limit of %d; write fewer arrays or attributes",
        text.size(), kMaxMetadataBytes);
  }
  return text;
}

std::optional<ConsolidatedGroup> parse_consolidated(const std::string& text) {
  const Json root = object_or_null(text);
  const Json& attributes = json_member(root, "attributes");
  const Json& copies = json_member(root, "consolidated_metadata");
  const Json& members = json_member(copies, "metadata");
  // Unknown fields would be lost, and Python's bare NaN would become a string.
  if (json_member(root, "zarr_format") != 3 || json_member(root, "node_type") != "group" ||
      json_member(copies, "kind") != "inline" || !members.is_object() ||
      root.size() != (attributes.is_object() ? 4U : 3U) || !Json::accept(text))
    return std::nullopt;
  const auto own_text = [&](const char* name) {
    const Json& value = json_member(json_member(copies, "shardtensor"), name);
    return value.is_string() ? value.get<std::string>() : "";
  };
  ConsolidatedGroup group = {.written_by = own_text("written_by"),
                             .step_description = own_text("step")};
  if (attributes.is_object()) group.attributes = text_of(attributes);
  for (const auto& [key, member] : members.items()) group.members[key] = text_of(member);
  return group;
}

std::string format_attributes(const Attributes& attributes) {
  Json object = Json::object();
  for (const auto& [name, value] : attributes) object[name] = json_of_attribute_value(value);
  return text_of(object);
}

LengthsByDimension dimension_lengths_in(const std::string& text) {
  const Json root = object_or_null(text);
  const Json& names = json_member(root, "dimension_names");
  const Json& shape = json_member(root, "shape");
  LengthsByDimension lengths;
  if (!names.is_array() || !shape.is_array() || names.size() != shape.size()) return lengths;
  for (size_t dim = 0; dim < names.size(); ++dim) {
    if (names[dim].is_string() && shape[dim].is_number_integer())
      lengths[names[dim].get<std::string>()] = shape[dim].get<int64_t>();
  }
  return lengths;
}

}  // namespace shardtensor::internal

#endif
