#pragma once

#include "shardtensor/io/formats/hdf5_file.h"
#include "shardtensor/io/formats/netcdf_conventions.h"

namespace shardtensor::internal {

/// Reads all the texts of a dataset of strings, as `variable`. Where that is longer than the
/// dataset, the texts are empty. The caller holds no `Hdf5Lock`.
std::vector<std::string> read_hdf5_texts(const Hdf5Location& dataset,
                                         const NetcdfVariable& variable);

}  // namespace shardtensor::internal
