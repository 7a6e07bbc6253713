// This file finds a Zarr store in a zip archive.

#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_NPZ

#include <set>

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

}  // namespace

std::unique_ptr<StoreNode> open_zipped_zarr(const std::shared_ptr<const ZipArchive>& archive) {
  const auto files = std::make_shared<const ZippedFiles>(archive);
  // `zip -r` puts the store's own folder in the archive, and zarr-python only its content.
  const std::vector<std::string> names = files->names_in("");
  const std::string root = names.size() == 1 && files->has_folder(names[0]) ? names[0] : "";
  return open_zarr(files, root);
}

}  // namespace shardtensor::internal

#endif
