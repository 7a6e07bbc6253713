#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shardtensor/io/array_writer.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {

/// Says which groups, arrays and texts `convert` copies, and what they become.
struct ConversionPlan {
  /// Opens the source. It throws if any member is damaged, and does not communicate.
  ConversionPlan(const std::string& source, const ConvertOptions& options, Format format);

  /// Fits the entries to the Zarr store that is to be at `target`.
  void arrange_for_zarr(const std::string& target);

  /// Returns the name below `root` of what becomes `entry`. It is empty for `root` itself.
  std::string source_of(const StoredEntry& entry) const { return is_one_array() ? "" : entry.name; }
  bool is_one_array() const { return root->entry().is_array; }

  std::unique_ptr<StoreNode> root;
  /// These have their names in the target, and each group comes before its members.
  std::vector<StoredEntry> entries;
  /// These members of the source are not copied, and each has a `problem` that says why.
  std::vector<StoredEntry> left_out;
};

}  // namespace shardtensor::internal
