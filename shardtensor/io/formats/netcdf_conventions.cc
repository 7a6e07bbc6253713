#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HDF5

#include "shardtensor/io/formats/netcdf_conventions.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "shardtensor/io/errors.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kMaxStoredTexts = 1 << 20;

bool is_well_formed_utf8(const std::string& text) {
  const auto is_ascii = [](char byte) { return static_cast<unsigned char>(byte) < 0x80; };
  // The JSON library checks the encoding as it prints.
  return std::ranges::all_of(text, is_ascii) ||
         text_of(text) == Json(text).dump(-1, ' ', false, Json::error_handler_t::ignore);
}

std::string utf8_of_latin1(const std::string& text) {
  std::string result;
  for (const char byte : text) {
    const auto code = static_cast<unsigned char>(byte);
    if (code >= 0x80) result.push_back(static_cast<char>(0xc0 | code >> 6));
    result.push_back(code >= 0x80 ? static_cast<char>(code & 0xbf) : byte);
  }
  return result;
}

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

Json json_of_attribute_number(double value) {
  if (std::isfinite(value)) return value;
  return value > 0 ? "Infinity" : value < 0 ? "-Infinity" : "NaN";
}

void check_size_of_stored_texts(const NetcdfVariable& variable, int64_t bytes_each) {
  const Shape texts = shape_of_joined_texts(variable);
  for (const Shape& shape : {variable.shape, texts}) check_shape("cannot be loaded", shape);
  if (texts.numel() > kMaxStoredTexts ||
      variable.shape.numel() > kMaxTextBytes / std::max<int64_t>(bytes_each, 1))
    fail_size_of_stored_texts();
}

void fail_size_of_stored_texts() {
  fail_io("holds over %d texts or %d bytes of text, which are the limits; store it as numbers",
          kMaxStoredTexts, kMaxTextBytes);
}

TextArray texts_of_variable(const NetcdfVariable& variable, const std::string& format,
                            Json attributes, std::vector<std::string> texts) {
  for (std::string& text : texts) {
    if (!is_well_formed_utf8(text)) text = utf8_of_latin1(text);
  }
  // These two describe the stored bytes, and xarray fails if it finds them on decoded texts.
  attributes.erase("_Encoding");
  attributes.erase("_FillValue");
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
