#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR || SHARDTENSOR_WITH_HDF5

#include "shardtensor/io/data/attributes.h"

#include <algorithm>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/json.h"

namespace shardtensor::internal {
namespace {

void flatten_attribute(const Json& value, const Shape& shape, int depth,
                       std::vector<const Json*>& leaves) {
  if (depth == shape.size() && !value.is_array()) return leaves.push_back(&value);
  if (depth == shape.size() || !value.is_array() ||
      static_cast<int64_t>(value.size()) != shape[depth])
    fail_io("has lists of unequal length; store it as arrays");
  for (const Json& entry : value) flatten_attribute(entry, shape, depth + 1, leaves);
}

}  // namespace

std::vector<std::string> attribute_names(const std::string& attributes) {
  const Json object = Json::parse(attributes);
  std::vector<std::string> names;
  for (const auto& [name, value] : object.items()) names.push_back(name);
  return names;
}

std::string attribute_text(const std::string& attributes, const std::string& name) {
  const Json object = Json::parse(attributes);
  const Json& value = json_member(object, name.c_str());
  return value.is_string() ? value.get<std::string>() : "";
}

Tensor attribute_tensor(const std::string& attributes, const std::string& name) {
  const Json object = Json::parse(attributes);
  if (!object.contains(name)) return {};
  const Json& value = object[name];
  Shape shape;
  for (const Json* next = &value; next != nullptr && next->is_array();
       next = next->empty() ? nullptr : &next->front())
    shape.push_back(static_cast<int64_t>(next->size()));
  std::vector<const Json*> leaves;
  flatten_attribute(value, shape, 0, leaves);
  std::vector<int64_t> integers;
  std::vector<float> reals;
  for (const Json* leaf : leaves) {
    const bool is_special = *leaf == "NaN" || *leaf == "Infinity" || *leaf == "-Infinity";
    if (!leaf->is_number() && !leaf->is_boolean() && !is_special)
      fail_io("has %s, which is not a number; leave it out of the fields",
              in_quotes(text_of(*leaf)));
    reals.push_back(is_special ? std::stof(leaf->get<std::string>()) : leaf->get<float>());
    if (leaf->is_number_unsigned() && leaf->get<uint64_t>() > INT64_MAX)
      fail_io("is beyond int64; store it as an array");
    if (leaf->is_boolean()) integers.push_back(leaf->get<bool>() ? 1 : 0);
    if (leaf->is_number_integer()) integers.push_back(leaf->get<int64_t>());
  }
  if (leaves.empty() || integers.size() != leaves.size()) return from_vector(reals, shape);
  return from_vector(integers, shape)
      .astype(std::ranges::all_of(leaves, &Json::is_boolean) ? DType::kBool : DType::kInt64);
}

}  // namespace shardtensor::internal

#endif
