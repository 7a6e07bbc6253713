// This file finds a Zarr store in a zip archive.

#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_NPZ

#include <algorithm>
#include <set>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/file_tree.h"
#include "shardtensor/io/formats/zip_archive.h"

namespace shardtensor::internal {
namespace {

class ZippedFiles final : public FileTree {
 public:
  explicit ZippedFiles(std::shared_ptr<const ZipArchive> archive) : archive_(std::move(archive)) {}

  bool has_folder(const std::string& key) const override {
    const auto first = archive_->files().lower_bound(key + "/");
    return first != archive_->files().end() && first->first.starts_with(key + "/");
  }

  std::unique_ptr<ByteSource> open(const std::string& key) const override {
    const auto found = archive_->files().find(key);
    return found != archive_->files().end() ? archive_->open(found->second) : nullptr;
  }

  std::vector<std::string> names_in(const std::string& key) const override {
    const std::string prefix = joined_key(key, "");
    std::set<std::string> names;
    for (auto next = archive_->files().lower_bound(prefix);
         next != archive_->files().end() && next->first.starts_with(prefix); ++next) {
      const std::string below = next->first.substr(prefix.size());
      names.insert(below.substr(0, below.find('/')));
    }
    return {names.begin(), names.end()};
  }

  // An open archive stays the same, whatever replaces it.
  uint64_t identity_of(const std::string& /*key*/) const override { return 0; }

 private:
  std::shared_ptr<const ZipArchive> archive_;
};

// Returns the outermost folders that have Zarr's metadata. zarr-python puts only a store's content
// in an archive, but `zip -r` puts the folders on the way to it there too.
std::set<std::string> outermost_zarr_folders(const ZipArchive& archive) {
  std::map<int64_t, std::set<std::string>> by_depth;
  for (const auto& [key, index] : archive.files()) {
    const size_t start = key.rfind('/') + 1;
    const std::string name = key.substr(start);
    if (name == "zarr.json" || name == ".zarray" || name == ".zgroup" || name == ".zmetadata")
      by_depth[std::ranges::count(key, '/')].insert(key.substr(0, start > 0 ? start - 1 : 0));
  }
  return by_depth.empty() ? std::set<std::string>() : by_depth.begin()->second;
}

}  // namespace

std::unique_ptr<StoreNode> open_zipped_zarr(const std::shared_ptr<const ZipArchive>& archive) {
  const std::set<std::string> roots = outermost_zarr_folders(*archive);
  if (roots.empty()) return nullptr;
  if (roots.size() > 1)
    fail_io("holds the Zarr stores %s; unpack it, and name one",
            quoted_list({roots.begin(), roots.end()}));
  return open_zarr(std::make_shared<const ZippedFiles>(archive), *roots.begin());
}

}  // namespace shardtensor::internal

#endif
