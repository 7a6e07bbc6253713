// This file reads zip archives of .npy files.

#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_NPZ

#include "shardtensor/io/formats/flat_group.h"
#include "shardtensor/io/formats/texts.h"
#include "shardtensor/io/formats/zip_archive.h"

namespace shardtensor::internal {

std::unique_ptr<StoreNode> open_npz(const std::shared_ptr<const ZipArchive>& archive) {
  std::set<std::string> names;
  for (const auto& [name, index] : archive->files()) {
    if (name.ends_with(".npy")) names.insert(name.substr(0, name.size() - 4));
  }
  if (names.empty() && !archive->files().empty()) return nullptr;
  const auto bytes_of = [archive](const std::string& name) {
    return archive->open(archive->files().at(name + ".npy"));
  };
  return std::make_unique<FlatGroup>(FlatArrays{
      .format = "NumPy archive",
      .names = std::move(names),
      .open = [bytes_of](const std::string& name) { return open_npy(bytes_of(name)); },
      .read_texts =
          [bytes_of](const std::string& name) { return read_npy_texts(*bytes_of(name)); }});
}

}  // namespace shardtensor::internal

#endif
