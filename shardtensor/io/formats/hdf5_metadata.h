#pragma once

// These functions translate HDF5's dataspaces, types and attributes. Callers hold an `Hdf5Lock`.

#include <optional>

#include "shardtensor/base/scalar.h"
#include "shardtensor/io/formats/hdf5_library.h"
#include "shardtensor/io/formats/json.h"
#include "shardtensor/tensor/npy_header.h"

namespace shardtensor::internal {

/// Returns whether a type of fixed-length strings pads them with blanks, as Fortran does.
bool is_padded_with_blanks(hid_t type);

/// Returns a string of fixed length up to its first zero, and without the blanks that pad it if it
/// `has_blanks`. This needs no lock.
std::string without_padding(std::string text, bool has_blanks);

Shape hdf5_shape_in(hid_t space);

/// Returns the dtype and the byte order of a type's elements, or throws if no dtype matches.
NpyHeader hdf5_elements_of(hid_t type);

/// Returns the value that stands for a dataset's unwritten elements, if its writer has chosen one.
std::optional<Scalar> hdf5_fill_value_of(hid_t dataset);

/// Returns an attribute's value. It is null if the attribute is missing, or of a type that JSON
/// lacks.
Json hdf5_attribute_of(hid_t object, const char* name);

/// Returns all attributes of an object. With `is_netcdf`, it leaves out those that only record how
/// the file is stored, and a list of one value becomes that value.
Json hdf5_attributes_of(hid_t object, bool is_netcdf);

}  // namespace shardtensor::internal
