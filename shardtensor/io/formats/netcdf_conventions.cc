#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HDF5

#include "shardtensor/io/formats/netcdf_conventions.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/texts.h"

namespace shardtensor::internal {
namespace {

Shape shape_of_joined_texts(const NetcdfVariable& variable) {
  return std::vector(variable.shape.begin(),
                     variable.shape.end() - (variable.joins_last_dimension ? 1 : 0));
}

}  // namespace

void find_joined_dimensions(const std::map<std::string, NetcdfVariable*>& variables) {
  std::set<std::string> kept;
  for (const auto& [name, variable] : variables) {
    kept.insert(name);
    for (const std::string& dimension : variable->dimension_names) {
      if (!variable->is_char || dimension != variable->dimension_names.back())
        kept.insert(dimension);
    }
  }
  for (const auto& [name, variable] : variables) {
    variable->joins_last_dimension =
        !variable->dimension_names.empty() && !kept.contains(variable->dimension_names.back());
  }
}

void check_size_of_stored_texts(const NetcdfVariable& variable, int64_t bytes_each) {
  const Shape texts = shape_of_joined_texts(variable);
  for (const Shape& shape : {variable.shape, texts}) check_shape("cannot be loaded", shape);
  if (texts.numel() > kMaxTextCount ||
      variable.shape.numel() > kMaxTextBytes / std::max<int64_t>(bytes_each, 1))
    fail_too_much_text();
}

TextArray texts_of_variable(const NetcdfVariable& variable, const std::string& format,
                            const Json& attributes, std::vector<std::string> texts) {
  StoredEntry entry = {.name = "",
                       .is_array = true,
                       .format = format,
                       .attributes = text_of(attributes),
                       .shape = shape_of_joined_texts(variable),
                       .dimension_names = variable.dimension_names};
  if (variable.joins_last_dimension) entry.dimension_names.pop_back();
  return {std::move(entry), std::move(texts)};
}

std::vector<std::string> joined_characters(const NetcdfVariable& variable,
                                           std::string_view characters) {
  std::vector<std::string> texts(shape_of_joined_texts(variable).numel());
  for (size_t index = 0; index < texts.size(); ++index) {
    const size_t length = characters.size() / texts.size();
    const std::string_view padded = characters.substr(index * length, length);
    texts[index] = padded.substr(0, padded.find_last_not_of('\0') + 1);
  }
  return texts;
}

}  // namespace shardtensor::internal

#endif
