#pragma once

// HDF5 would look for a virtual dataset's sources wherever its environment variables say, give fill
// values for a missing one, and recurse without end in a loop. So the sources are read from here.
// Callers of these functions hold an `Hdf5Lock`.

#include "shardtensor/io/formats/hdf5_file.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {

/// Opens the elements of any dataset, as `open_hdf5_dataset` does those of an ordinary one.
std::unique_ptr<StoreNode> open_hdf5_elements(const Hdf5Location& dataset);

/// Returns the dataspace of any dataset. It throws where HDF5 would open other files to find it.
Hdf5Handle hdf5_space_of(hid_t dataset);

}  // namespace shardtensor::internal
