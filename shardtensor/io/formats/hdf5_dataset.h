#pragma once

#include "shardtensor/io/formats/hdf5_library.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {

/// Throws if a dataset has these creation properties, and keeps its elements in other files.
void require_own_hdf5_storage(hid_t properties);

/// Opens the elements of a dataset that is not virtual. The entry has only a shape, a dtype and
/// chunks. With `as_bytes`, each element is read whole as its bytes, along one more dimension.
///
/// The caller holds an `Hdf5Lock` for this call, but none while it reads, since reads use threads.
std::unique_ptr<StoreNode> open_hdf5_dataset(Hdf5Handle dataset, bool as_bytes = false);

}  // namespace shardtensor::internal
