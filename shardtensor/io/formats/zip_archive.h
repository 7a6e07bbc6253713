#pragma once

#include <map>
#include <memory>
#include <string>

#include "shardtensor/io/store.h"

namespace shardtensor::internal {

struct ZipHandle;

/// An open zip archive. Several threads may use it, and the files that it opens may outlive it.
class ZipArchive {
 public:
  explicit ZipArchive(const std::string& path);

  /// Maps the name of each file to its index. Of several files of one name, the last one counts,
  /// since zarr-python appends a file to replace it.
  const std::map<std::string, uint64_t>& files() const { return files_; }
  std::unique_ptr<ByteSource> open(uint64_t index) const;

 private:
  std::shared_ptr<ZipHandle> handle_;
  std::map<std::string, uint64_t> files_;
};

// These open what an archive holds, or return null if it holds something else.
std::unique_ptr<StoreNode> open_npz(const std::shared_ptr<const ZipArchive>& archive);
std::unique_ptr<StoreNode> open_zipped_zarr(const std::shared_ptr<const ZipArchive>& archive);

}  // namespace shardtensor::internal
