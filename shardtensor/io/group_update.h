#pragma once

#include <filesystem>
#include <memory>

#include "shardtensor/io/consolidated_group.h"
#include "shardtensor/io/staging.h"

namespace shardtensor::internal {

/// Returns the lengths that the other members of its group have along the dimensions of the array
/// that is to be at `member_path`, and perhaps along more. An empty name stands for the default
/// one.
LengthsByDimension lengths_beside(const std::string& member_path, std::vector<std::string> names);

/// Keeps an existing Zarr v3 group true while one member is added or replaced. One rank makes this,
/// which keeps other saves from changing the group until it is destroyed.
///
/// The group has no consolidated metadata between `begin` and `finish`. So if the job is killed,
/// readers list its members instead of trusting stale copies.
class GroupUpdate {
 public:
  explicit GroupUpdate(const std::string& member_path);

  /// Call this before the member changes. `metadata` has the text of each of its new zarr.json, by
  /// the key within the member, which is empty for the member itself.
  void begin(const std::map<std::string, std::string>& metadata);
  /// Call this once the member has changed.
  void finish() const;

 private:
  void replace_metadata(const std::string& text) const;

  std::filesystem::path member_;
  std::string metadata_path_;
  std::unique_ptr<Staging> staging_;
  // This is empty if the group had no consolidated metadata.
  std::string final_text_;
};

}  // namespace shardtensor::internal
