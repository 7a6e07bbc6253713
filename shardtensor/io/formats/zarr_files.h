#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shardtensor/io/store.h"

namespace shardtensor::internal {

/// The files of a Zarr store, which are in a folder or in a zip archive. The functions mean the
/// same as those of `Folder`.
class ZarrFiles {
 public:
  virtual ~ZarrFiles() = default;

  virtual bool has_folder(const std::string& key) const = 0;
  virtual std::unique_ptr<ByteSource> open(const std::string& key) const = 0;
  virtual std::vector<std::string> names_in(const std::string& key) const = 0;
  virtual uint64_t identity_of(const std::string& key) const = 0;
};

/// Does what `open_zarr` does, on any files.
std::unique_ptr<StoreNode> open_zarr_files(std::unique_ptr<const ZarrFiles> files,
                                           const std::string& key, bool needs_all_chunks = false);

}  // namespace shardtensor::internal
