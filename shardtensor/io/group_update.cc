#include "shardtensor/io/group_update.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/zarr_dimensions.h"
#include "shardtensor/io/formats/zarr_metadata.h"
#include "shardtensor/io/replacement.h"

namespace shardtensor::internal {

LengthsByDimension lengths_beside(const std::string& member_path, std::vector<std::string> names) {
  for (size_t dim = 0; dim < names.size(); ++dim) {
    if (names[dim].empty()) names[dim] = default_dimension_name(dim);
  }
  const std::filesystem::path member = replaced_path(member_path);
  const Folder group(member.parent_path());
  LengthsByDimension lengths;
  const auto is_known = [&](const std::string& name) { return lengths.contains(name); };
  for (const std::string& other : group.names_in("")) {
    if (std::ranges::all_of(names, is_known)) break;
    if (other != member.filename() && group.has_folder(other))
      lengths.merge(dimension_lengths_in(group.text(joined_key(other, "zarr.json")).value_or("")));
  }
  return lengths;
}

GroupUpdate::GroupUpdate(const std::string& member_path)
    : member_(replaced_path(member_path)), metadata_path_(member_.parent_path() / "zarr.json") {
  // Sub-meshes may save other members at the same time. Each holds the lock only for a moment.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  while (staging_ == nullptr) {
    try {
      staging_ = std::make_unique<Staging>(metadata_path_);
    } catch (const Error& error) {
      if (std::chrono::steady_clock::now() > deadline)
        fail_io("is in a group that %s", error.what());
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }
}

void GroupUpdate::begin(const std::map<std::string, std::string>& metadata) {
  std::optional<ConsolidatedGroup> group =
      parse_consolidated(Folder().text(metadata_path_).value_or(""));
  if (!group) return;
  const std::string name = member_.filename();
  // Saving the whole group again must not delete a member that another call has added.
  if (!group->members.contains(name)) group->written_by.clear();
  std::erase_if(group->members,
                [&](const auto& member) { return member.first.starts_with(name + "/"); });
  for (const auto& [key, text] : metadata)
    group->members[key.empty() ? name : joined_key(name, key)] = text;
  final_text_ = format_consolidated(*group);
  replace_metadata(format_zarr3({.name = "", .attributes = group->attributes}));
}

void GroupUpdate::finish() const {
  if (!final_text_.empty()) replace_metadata(final_text_);
}

void GroupUpdate::replace_metadata(const std::string& text) const {
  Folder(staging_path(metadata_path_)).write(kStagedKey, text);
  staging_->publish();
}

}  // namespace shardtensor::internal
