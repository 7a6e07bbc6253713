#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HDF5

#include "shardtensor/io/formats/hdf5_metadata.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>
#include <bit>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/netcdf_conventions.h"

namespace shardtensor::internal {
namespace {

// This is H5T_COMPLEX, which headers before HDF5 2.0 lack.
constexpr int kComplexClass = 11;

// These are the names that h5py, MATLAB, Octave and others give to a complex number's parts.
bool are_complex_parts(const std::vector<std::string>& fields) {
  if (fields.size() != 2) return false;
  const std::string both = absl::AsciiStrToLower(fields[0] + " " + fields[1]);
  return both == "r i" || both == "re im" || both == "real imag" || both == "real imaginary";
}

// Tells IEEE's half from other floats of two bytes by how one value converts. H5Tget_ebias would do
// too, but a host that links HDF5 statically seldom has that function.
bool is_ieee_half(hid_t type) {
  // These bits read the same in both byte orders.
  auto value = std::bit_cast<double>(uint64_t{0x3c3c3c3c3c3c3c3c});
  return H5Tconvert(type, H5T_NATIVE_DOUBLE_g, 1, &value, nullptr, H5P_DEFAULT) >= 0 &&
         value == 0x1.0fp0;
}

template <typename T>
Json hdf5_attribute_numbers(hid_t attribute, hid_t memory_type, size_t count) {
  std::vector<T> values(count);
  hdf5_checked(H5Aread(attribute, memory_type, values.data()));
  return values;
}

Json hdf5_attribute_texts(hid_t attribute, hid_t type, size_t count) {
  Json texts = Json::array();
  if (H5Tis_variable_str(type) > 0) {
    std::vector<char*> pointers(count);
    hdf5_checked(H5Aread(attribute, type, static_cast<void*>(pointers.data())));
    for (char* pointer : pointers) {
      texts.push_back(pointer != nullptr ? pointer : "");
      H5free_memory(pointer);
    }
    return texts;
  }
  const size_t length = H5Tget_size(type);
  std::string all(count * length, '\0');
  hdf5_checked(H5Aread(attribute, type, all.data()));
  const bool has_blanks = is_padded_with_blanks(type);
  for (size_t index = 0; index < count; ++index)
    texts.push_back(without_padding(all.substr(index * length, length), has_blanks));
  return texts;
}

// Returns an attribute's value, or null if it is of a type that JSON lacks.
Json hdf5_attribute_value(hid_t attribute) {
  const Hdf5Handle type(H5Aget_type(attribute));
  const Hdf5Handle space(H5Aget_space(attribute));
  const hssize_t count = H5Sget_simple_extent_npoints(space);
  if (count < 1 || count > kMaxAttributeValues ||
      H5Tget_size(type) > static_cast<size_t>(64 * kMaxAttributeValues / count))
    return {};
  Json flat;
  const H5T_class_t kind = H5Tget_class(type);
  if (kind == H5T_STRING) flat = hdf5_attribute_texts(attribute, type, count);
  if (kind == H5T_FLOAT)
    flat = hdf5_attribute_numbers<double>(attribute, H5T_NATIVE_DOUBLE_g, count);
  if (kind == H5T_INTEGER || kind == H5T_ENUM) {
    flat = H5Tget_sign(type) == H5T_SGN_NONE
               ? hdf5_attribute_numbers<uint64_t>(attribute, H5T_NATIVE_UINT64_g, count)
               : hdf5_attribute_numbers<int64_t>(attribute, H5T_NATIVE_INT64_g, count);
  }
  if (flat.is_null()) return flat;
  const bool is_bool = kind == H5T_ENUM && hdf5_elements_of(type).dtype == DType::kBool;
  for (Json& value : flat) {
    if (is_bool) value = value != 0;
    if (kind == H5T_FLOAT) value = json_of_real(value.get<double>());
  }
  const Shape shape = hdf5_shape_in(space);
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    Json rows = Json::array();
    for (auto first = flat.begin(); first != flat.end(); first += shape[dim])
      rows.push_back(Json::array_t(first, first + shape[dim]));
    flat = std::move(rows);
  }
  return flat[0];
}

bool is_netcdf4_bookkeeping(const std::string& attribute) {
  constexpr std::array kNames = {"CLASS",          "DIMENSION_LIST",     "NAME",
                                 "REFERENCE_LIST", "_NCProperties",      "_nc3_strict",
                                 "_Netcdf4Dimid",  "_Netcdf4Coordinates"};
  return std::find(kNames.begin(), kNames.end(), attribute) != kNames.end();
}

// NetCDF keeps every attribute as a list, which may be empty.
Json netcdf4_attribute_value(hid_t attribute) {
  if (H5Sget_simple_extent_npoints(Hdf5Handle(H5Aget_space(attribute))) == 0)
    return H5Tget_class(Hdf5Handle(H5Aget_type(attribute))) == H5T_STRING ? Json("")
                                                                          : Json::array();
  const Json value = hdf5_attribute_value(attribute);
  return value.is_array() && value.size() == 1 ? value[0] : value;
}

}  // namespace

// This sees how an empty string converts. H5Tget_strpad would do too, but a host that links HDF5
// statically seldom has that function.
bool is_padded_with_blanks(hid_t type) {
  std::string text(H5Tget_size(type), '\0');
  return H5Tconvert(H5T_C_S1_g, type, 1, text.data(), nullptr, H5P_DEFAULT) >= 0 && text[0] == ' ';
}

std::string without_padding(std::string text, bool has_blanks) {
  text.resize(std::min(text.size(), text.find('\0')));
  if (has_blanks) text.resize(text.find_last_not_of(' ') + 1);
  return text;
}

Shape hdf5_shape_in(hid_t space) {
  std::vector<hsize_t> extents(hdf5_checked(H5Sget_simple_extent_ndims(space)));
  if (extents.size() > kMaxDims) fail_io("has more than %d dimensions; reshape it", kMaxDims);
  hdf5_checked(H5Sget_simple_extent_dims(space, extents.data(), nullptr));
  return H5Sget_simple_extent_type(space) == H5S_NULL
             ? Shape{0}
             : Shape(std::vector<int64_t>(extents.begin(), extents.end()));
}

// h5py keeps bools as an enumeration, and complex numbers as pairs. Elements are read as they are
// stored.
NpyHeader hdf5_elements_of(hid_t type) {
  const H5T_class_t kind = H5Tget_class(type);
  const size_t size = H5Tget_size(type);
  const auto is_one_of = [&](std::initializer_list<hid_t> standards) {
    return std::ranges::any_of(standards,
                               [&](hid_t standard) { return H5Tequal(type, standard) > 0; });
  };
  const auto member_name = [&](unsigned index) {
    const std::unique_ptr<char, herr_t (*)(void*)> name(H5Tget_member_name(type, index),
                                                        H5free_memory);
    return std::string(name != nullptr ? name.get() : "");
  };
  std::string code = "an HDF5 type";
  const std::string order = H5Tget_order(type) == H5T_ORDER_BE ? ">" : "<";
  if (kind == H5T_ENUM && size == 1 && H5Tget_nmembers(type) == 2 &&
      H5Tget_member_index(type, "TRUE") >= 0) {
    code = "b1";
  } else if (kind == H5T_ENUM) {
    return hdf5_elements_of(Hdf5Handle(H5Tget_super(type)));
  } else if (kind == H5T_INTEGER && H5Tget_precision(type) == 8 * size) {
    code = order + (H5Tget_sign(type) == H5T_SGN_NONE ? "u" : "i") + std::to_string(size);
  } else if (kind == H5T_BITFIELD && H5Tget_precision(type) == 8 * size) {
    code = order + "u" + std::to_string(size);
  } else if (kind == H5T_FLOAT &&
             (is_one_of({H5T_IEEE_F32LE_g, H5T_IEEE_F32BE_g, H5T_IEEE_F64LE_g, H5T_IEEE_F64BE_g}) ||
              (size == 2 && is_ieee_half(type)))) {
    code = order + "f" + std::to_string(size);
  } else if (kind == H5T_COMPOUND) {
    std::vector<std::string> fields(hdf5_checked(H5Tget_nmembers(type)));
    for (unsigned index = 0; index < fields.size(); ++index) fields[index] = member_name(index);
    const Hdf5Handle part(H5Tget_member_type(type, 0));
    if (!are_complex_parts(fields) || H5Tget_class(part) != H5T_FLOAT ||
        H5Tequal(part, Hdf5Handle(H5Tget_member_type(type, 1))) <= 0 ||
        2 * H5Tget_size(part) != size || H5Tget_member_offset(type, 0) != 0 ||
        hdf5_elements_of(part).dtype == DType::kFloat16) {
      fail_io(
          "holds a compound type with the fields %s, which no dtype matches; save each field as an "
          "array of its own",
          quoted_list(fields));
    }
    code = order + "c" + std::to_string(size);
  } else if (static_cast<int>(kind) == kComplexClass) {
    if (hdf5_elements_of(Hdf5Handle(H5Tget_super(type))).dtype != DType::kFloat16)
      code = order + "c" + std::to_string(size);
  } else if (kind == H5T_STRING) {
    code = "text";
  }
  NpyHeader elements;
  parse_npy_type(code, elements);
  return elements;
}

std::optional<Scalar> hdf5_fill_value_of(hid_t dataset) {
  const Hdf5Handle properties(H5Dget_create_plist(dataset));
  H5D_fill_value_t kind = H5D_FILL_VALUE_UNDEFINED;
  hdf5_checked(H5Pfill_value_defined(properties, &kind));
  if (kind != H5D_FILL_VALUE_USER_DEFINED) return std::nullopt;
  const Hdf5Handle type(H5Dget_type(dataset));
  const NpyHeader elements = hdf5_elements_of(type);
  std::vector<std::byte> bytes(H5Tget_size(type));
  hdf5_checked(H5Pget_fill_value(properties, type, bytes.data()));
  normalize_elements(bytes, elements.dtype, elements.is_byte_swapped);
  return Scalar(elements.dtype, bytes.data());
}

Json hdf5_attribute_of(hid_t object, const char* name) {
  if (hdf5_checked(H5Aexists(object, name)) == 0) return {};
  return hdf5_attribute_value(Hdf5Handle(H5Aopen(object, name, H5P_DEFAULT)));
}

Json hdf5_attributes_of(hid_t object, bool is_netcdf) {
  std::vector<std::string> names;
  const auto collect = [](hid_t, const char* name, const H5A_info_t*, void* found) {
    static_cast<std::vector<std::string>*>(found)->emplace_back(name);
    return 0;
  };
  hdf5_checked(H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_NATIVE, nullptr, collect, &names));
  Json attributes = Json::object();
  for (const std::string& name : names) {
    if (is_netcdf && is_netcdf4_bookkeeping(name)) continue;
    const Hdf5Handle attribute(H5Aopen(object, name.c_str(), H5P_DEFAULT));
    attributes[name] =
        is_netcdf ? netcdf4_attribute_value(attribute) : hdf5_attribute_value(attribute);
  }
  if (is_netcdf && H5Iget_type(object) == H5I_DATASET) attributes.erase(kRoundingAttribute);
  return attributes;
}

}  // namespace shardtensor::internal

#endif
