#pragma once

// A NetCDF-4 file is an HDF5 file that keeps its dimensions as datasets, called dimension scales.
// This file finds the variables and dimensions that libnetcdf would.

#include <set>

#include "shardtensor/io/formats/hdf5_file.h"
#include "shardtensor/io/formats/netcdf_conventions.h"

namespace shardtensor::internal {

/// A variable that has a dimension's name, but is not its coordinate, is stored with this prefix.
inline constexpr const char* kNonCoordinatePrefix = "_nc4_non_coord_";

/// Describes a NetCDF-4 file. The keys are paths of hard links.
struct Netcdf4Index {
  /// Along an unlimited dimension, a variable can be longer than its dataset.
  std::map<std::string, NetcdfVariable> variables;
  /// These are the named types, and the dimensions that have no coordinate variable.
  std::set<std::string> hidden;
  bool has_dimensions = false;
};

/// Returns the index of a file, or null if it is plain HDF5. The caller holds an `Hdf5Lock`.
std::shared_ptr<const Netcdf4Index> netcdf4_index_of(Hdf5File& file);

/// Returns the names of the scales that a dataset of a plain HDF5 file has, if it has one for each
/// dimension. `dataset` is the open object at `place`.
std::vector<std::string> names_of_scales(const Hdf5Location& place, hid_t dataset);

/// Returns the name that NetCDF gives to a link.
std::string netcdf4_name_of(const std::string& link);

/// Returns what NetCDF reads for an unwritten element, if a variable has no fill value of its own.
Scalar default_netcdf_fill(DType dtype);

}  // namespace shardtensor::internal
