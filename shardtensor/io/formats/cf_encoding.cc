#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR || SHARDTENSOR_WITH_HDF5

#include "shardtensor/io/formats/cf_encoding.h"

#include <absl/strings/escaping.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "shardtensor/io/checkpoint/manifest.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/json.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kFillValue = "_FillValue";
constexpr const char* kMissingValue = "missing_value";
constexpr const char* kScaleFactor = "scale_factor";
constexpr const char* kAddOffset = "add_offset";
constexpr const char* kUnsigned = "_Unsigned";
constexpr const char* kDimensionNames = "_ARRAY_DIMENSIONS";

[[noreturn]] void fail_attribute(const char* name, const Json& value, const char* wanted) {
  fail_io("has the %s %s, and needs %s; mend it, or ask for raw values", name,
          in_quotes(text_of(value)), wanted);
}

// In Zarr v3, xarray writes a floating-point _FillValue as the base64 of a float64.
std::string base64_of(double value) {
  return absl::Base64Escape({reinterpret_cast<const char*>(&value), sizeof value});
}

std::optional<double> number_in(const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (!value.is_string()) return std::nullopt;
  const std::string text = value.get<std::string>();
  if (text == "NaN" || text == "Infinity" || text == "-Infinity") return std::stod(text);
  std::string bytes;
  double number = 0;
  if (!text.ends_with('=') || !absl::Base64Unescape(text, &bytes) || bytes.size() != sizeof number)
    return std::nullopt;
  std::memcpy(&number, bytes.data(), sizeof number);
  return number;
}

Json fill_attribute(const Scalar& fill, DType dtype) {
  if (!is_inexact(dtype)) return json_of_number(fill, dtype);
  const auto value = fill.to<std::complex<double>>("");
  if (!is_complex(dtype)) return base64_of(value.real());
  return Json::array({base64_of(value.real()), base64_of(value.imag())});
}

// Zarr v2's fill value marks missing values in the arrays that xarray opens, which are those with
// named dimensions. In others it is mostly zarr-python's default of 0, which is an ordinary value.
bool is_fill_value_missing(const StoredEntry& array, const Json& attributes) {
  if (!array.format.starts_with("Zarr v2") || !array.fill_value) return false;
  if (attributes.contains(kDimensionNames)) return true;
  return (attributes.contains(kScaleFactor) || attributes.contains(kAddOffset)) &&
         !attributes.contains(kFillValue) && array.fill_value->to<std::complex<double>>("") != 0.0;
}

// Returns an array's attributes as xarray sees them, whatever the array's format.
Json cf_attributes_of(const StoredEntry& array) {
  Json attributes = Json::parse(array.attributes);
  // Writers of HDF5 often keep a single number as a list of one.
  for (const char* name : {kFillValue, kMissingValue, kScaleFactor, kAddOffset, kUnsigned}) {
    const Json& value = json_member(attributes, name);
    if (array.format == "HDF5" && value.is_array() && value.size() == 1)
      attributes[name] = Json(value[0]);
  }
  if (is_fill_value_missing(array, attributes))
    attributes[kFillValue] = fill_attribute(*array.fill_value, array.dtype);
  return attributes;
}

std::vector<double> numbers_in(const Json& attributes, const char* name) {
  const Json& value = json_member(attributes, name);
  std::vector<double> numbers;
  if (value.is_null()) return numbers;
  for (const Json& entry : value.is_array() ? value : Json::array({value})) {
    const std::optional<double> number = number_in(entry);
    if (!number) fail_attribute(name, value, "a number");
    numbers.push_back(*number);
  }
  return numbers;
}

std::optional<double> factor_in(const Json& attributes, const char* name) {
  const std::vector<double> numbers = numbers_in(attributes, name);
  if (numbers.empty()) return std::nullopt;
  if (numbers.size() > 1 || !std::isfinite(numbers[0]))
    fail_attribute(name, attributes[name], "one finite number");
  return numbers[0];
}

DType element_dtype_of(DType stored, const Json& is_unsigned) {
  const std::string name = to_string(stored);
  if (is_unsigned == "true" && name.starts_with("int")) return parse_dtype("u" + name);
  if (is_unsigned == "false" && name.starts_with("uint")) return parse_dtype(name.substr(1));
  return stored;
}

std::vector<std::complex<double>> fill_values_in(const Json& attributes, DType stored,
                                                 DType element) {
  std::vector<std::complex<double>> values;
  // A bool has no value to spare for missing ones.
  if (stored == DType::kBool) return values;
  const std::vector<double> fills = numbers_in(attributes, kFillValue);
  if (is_complex(stored) && fills.size() == 2) {
    values.emplace_back(fills[0], fills[1]);
  } else {
    // _FillValue is given in the stored dtype, so it wraps round as the elements do.
    const double range = std::ldexp(1.0, static_cast<int>(8 * item_size(stored)));
    const bool is_now_unsigned = to_string(element).starts_with('u');
    for (double fill : fills) {
      if (element != stored && is_now_unsigned && fill < 0) fill += range;
      if (element != stored && !is_now_unsigned && fill >= range / 2) fill -= range;
      values.emplace_back(fill);
    }
  }
  // Some writers give a text such as "-1.e+34f". For xarray no element equals that, but integers
  // still become floating-point values. Infinity has the same effect.
  if (const Json& text = json_member(attributes, kMissingValue);
      text.is_string() && !number_in(text)) {
    if (!is_inexact(stored)) values.emplace_back(INFINITY);
  } else {
    for (const double missing : numbers_in(attributes, kMissingValue)) values.emplace_back(missing);
  }
  std::erase_if(values, [](std::complex<double> value) {
    return std::isnan(value.real()) || std::isnan(value.imag());
  });
  return values;
}

// These are xarray's rules, but for a lone scale_factor of an integer type: xarray then computes in
// that type, which truncates, overflows and has no NaN.
DType decoded_dtype_of(const StoreNode& array, const CfEncoding& encoding) {
  const DType element = encoding.element_dtype;
  if (!encoding.scale_factor && !encoding.add_offset) {
    if (encoding.fill_values.empty() || is_inexact(element)) return element;
    return item_size(element) <= 2 ? DType::kFloat32 : DType::kFloat64;
  }
  if (!encoding.scale_factor || array.attribute_dtype(kScaleFactor) != DType::kFloat32)
    return DType::kFloat64;
  if (!encoding.add_offset) return DType::kFloat32;
  const bool is_32_bit_integer = !is_inexact(element) && item_size(element) == 4;
  return array.attribute_dtype(kAddOffset) == DType::kFloat32 && !is_32_bit_integer
             ? DType::kFloat32
             : DType::kFloat64;
}

// JSON has no infinity, and xarray takes "Infinity" in a missing_value for a text. So that mark
// changes places with the _FillValue, whose base64 can hold it.
void move_infinite_mark_to_fill_value(Json& attributes, DType dtype) {
  const Json& given = json_member(attributes, kMissingValue);
  Json marks = given.is_array() ? given : Json::array({given});
  const auto infinite = std::ranges::find_if(
      marks, [](const Json& mark) { return mark == "Infinity" || mark == "-Infinity"; });
  if (infinite == marks.end()) return;
  const double infinity = *infinite == "Infinity" ? HUGE_VAL : -HUGE_VAL;
  const double fill = number_in(json_member(attributes, kFillValue)).value_or(NAN);
  if (fill == -infinity) return;
  marks.erase(infinite);
  if (std::isfinite(fill)) marks.push_back(fill);
  attributes[kFillValue] = fill_attribute(infinity, dtype);
  attributes.erase(kMissingValue);
  if (!marks.empty()) attributes[kMissingValue] = std::move(marks);
}

}  // namespace

CfEncoding cf_encoding_of(const StoreNode& array) {
  const DType stored = array.entry().dtype;
  const Json attributes = cf_attributes_of(array.entry());
  const DType element = element_dtype_of(stored, json_member(attributes, kUnsigned));
  CfEncoding encoding = {.element_dtype = element,
                         .decoded_dtype = element,
                         .fill_values = fill_values_in(attributes, stored, element),
                         .scale_factor = factor_in(attributes, kScaleFactor),
                         .add_offset = factor_in(attributes, kAddOffset)};
  if (is_complex(stored) && (encoding.scale_factor || encoding.add_offset))
    fail_io("is complex, and has a scale_factor or add_offset; ask for raw values, and apply it");
  encoding.decoded_dtype = decoded_dtype_of(array, encoding);
  // NetCDF has no bools, so xarray writes them as bytes with this attribute.
  if (stored == DType::kInt8 && json_member(attributes, "dtype") == "bool")
    encoding.decoded_dtype = DType::kBool;
  return encoding;
}

std::string attributes_for_zarr3(const StoredEntry& array) {
  if (!array.is_array) {
    // The copy of a checkpoint is a plain group, since it would fail the manifest's checksums.
    Json attributes = Json::parse(array.attributes);
    attributes.erase(kManifestAttribute);
    return text_of(attributes);
  }
  Json attributes = cf_attributes_of(array);
  // Zarr v3 has a field of its own for the names of dimensions.
  if (array.format.starts_with("Zarr v2") &&
      std::ssize(array.dimension_names) == array.shape.size())
    attributes.erase(kDimensionNames);
  const std::optional<double> fill = number_in(json_member(attributes, kFillValue));
  if (fill && is_inexact(array.dtype)) attributes[kFillValue] = fill_attribute(*fill, array.dtype);
  // xarray fails on a _FillValue that is not one number, but takes anything as a missing_value.
  if (!fill && attributes.contains(kFillValue) && !attributes[kFillValue].is_boolean() &&
      !(is_complex(array.dtype) && attributes[kFillValue].is_array())) {
    Json marks = attributes[kFillValue];
    if (const Json& own = json_member(attributes, kMissingValue);
        marks.is_array() && !own.is_null()) {
      for (const Json& mark : own) marks.push_back(mark);
    }
    if (marks.is_array() || (marks.is_string() && !attributes.contains(kMissingValue)))
      attributes[kMissingValue] = std::move(marks);
    attributes.erase(kFillValue);
  }
  // A NaN in missing_value marks nothing, but as a text it would change how xarray reads the other
  // values.
  if (json_member(attributes, kMissingValue).is_array())
    std::erase(attributes[kMissingValue].get_ref<Json::array_t&>(), "NaN");
  for (const char* name : {kFillValue, kMissingValue}) {
    if (json_member(attributes, name) == "NaN") attributes.erase(name);
  }
  if (is_inexact(array.dtype) && !is_complex(array.dtype))
    move_infinite_mark_to_fill_value(attributes, array.dtype);
  return text_of(attributes);
}

}  // namespace shardtensor::internal

#endif
