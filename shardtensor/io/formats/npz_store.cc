// This file reads zip archives of .npy files.

#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_NPZ

#include <algorithm>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/texts.h"
#include "shardtensor/io/formats/zip_archive.h"

namespace shardtensor::internal {
namespace {

// Slashes in the arrays' names make groups.
class NpzGroup final : public StoreNode {
 public:
  using Indices = std::map<std::string, uint64_t>;

  NpzGroup(std::shared_ptr<const ZipArchive> archive, Indices indices)
      : archive_(std::move(archive)), indices_(std::move(indices)) {
    entry_.format = "NumPy archive";
  }

  std::vector<std::string> members() const override {
    std::vector<std::string> names;
    for (const auto& [name, index] : indices_) names.push_back(name.substr(0, name.find('/')));
    std::ranges::sort(names);
    names.erase(std::unique(names.begin(), names.end()), names.end());
    return names;
  }

  std::unique_ptr<StoreNode> open(const std::string& name) const override {
    if (indices_.contains(name)) return open_npy(archive_->open(indices_.at(name)));
    Indices below;
    for (auto next = indices_.lower_bound(name + "/");
         next != indices_.end() && next->first.starts_with(name + "/"); ++next)
      below[next->first.substr(name.size() + 1)] = next->second;
    return below.empty() ? nullptr : std::make_unique<NpzGroup>(archive_, std::move(below));
  }

  std::optional<TextArray> read_texts(const std::string& name) const override {
    if (!indices_.contains(name)) return std::nullopt;
    return read_npy_texts(*archive_->open(indices_.at(name)));
  }

 private:
  std::shared_ptr<const ZipArchive> archive_;
  Indices indices_;
};

}  // namespace

std::unique_ptr<StoreNode> open_npz(const std::shared_ptr<const ZipArchive>& archive) {
  NpzGroup::Indices indices;
  for (const auto& [name, index] : archive->files()) {
    if (name.ends_with(".npy")) indices[name.substr(0, name.size() - 4)] = index;
  }
  for (const auto& [name, index] : indices) {
    const auto below = indices.lower_bound(name + "/");
    if (below != indices.end() && below->first.starts_with(name + "/"))
      fail_io("has %s as both an array and a group; rename one", in_quotes(name));
  }
  if (indices.empty() && !archive->files().empty()) return nullptr;
  return std::make_unique<NpzGroup>(archive, std::move(indices));
}

}  // namespace shardtensor::internal

#endif
