#include "shardtensor/io/conversion_plan.h"

#include <algorithm>
#include <filesystem>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/cf_encoding.h"
#include "shardtensor/io/formats/decoded_store.h"
#include "shardtensor/io/formats/zarr_dimensions.h"
#include "shardtensor/io/group_update.h"
#include "shardtensor/io/replacement.h"
#include "shardtensor/io/zarr_datasets.h"

namespace shardtensor::internal {
namespace {

// A group that says nothing of its own about its only array is converted as that array.
bool is_just_one_array(const std::vector<StoredEntry>& entries) {
  return entries.size() == 2 && entries[0].attributes == "{}" && entries[1].is_array &&
         (entries[0].format.starts_with("Zarr") || has_only_default_dimensions(entries[1]));
}

std::string last_name_in(const std::string& member) {
  const std::string name = member.substr(0, member.find_last_not_of('/') + 1);
  return name.substr(name.rfind('/') + 1);
}

}  // namespace

ConversionPlan::ConversionPlan(const std::string& source, const ConvertOptions& options,
                               Format format) {
  std::string member = stored_member_name(source, options.member);
  root = open_stored(source, member);
  entries = entries_of(*root);
  if (!is_one_array() && (format == Format::kNpy || is_just_one_array(entries))) {
    // Coordinates and texts are passed over, as `load` passes over them.
    std::ranges::copy_if(entries, std::back_inserter(left_out), &StoredEntry::is_text);
    const std::string name = name_of_only_array(entries);
    root = open_below(*root, name);
    member = joined_key(member, name);
  }
  if (is_one_array()) {
    root = decoded_unless(options.raw || format == Format::kZarr, std::move(root));
    entries = {root->entry()};
  }
  if (is_one_array() && format == Format::kZarr) entries[0].name = last_name_in(member);
  for (StoredEntry& entry : entries) {
    if (format == Format::kZarr) entry.attributes = attributes_for_zarr3(entry);
    if (entry.problem.empty() || entry.is_text) continue;
    if (!cannot_be_tensor(entry.problem)) fail_member(*root, entry, entry.name);
    left_out.push_back(entry);
  }
  std::erase_if(entries,
                [](const StoredEntry& entry) { return !entry.problem.empty() && !entry.is_text; });
  const auto has_elements = [](const StoredEntry& entry) {
    return entry.is_array || entry.is_text;
  };
  if (!left_out.empty() && std::ranges::none_of(entries, has_elements))
    fail_member(*root, left_out[0], left_out[0].name);
}

void ConversionPlan::arrange_for_zarr(const std::string& target) {
  if (!is_one_array()) return name_dimensions_for_xarray(entries);
  const std::filesystem::path path = replaced_path(target);
  if (std::filesystem::exists(path.parent_path() / "zarr.json")) {
    entries[0].name = path.filename();
    entries[0].dimension_names.resize(entries[0].shape.size());
    name_dimensions_for_xarray(entries, lengths_beside(path, entries[0].dimension_names));
    entries[0].name.clear();
    return;
  }
  // xarray opens only groups, so an array that is in none gets its own.
  if (entries[0].name.empty()) entries[0].name = kLoneArrayKey;
  entries.insert(entries.begin(), StoredEntry{.name = ""});
  name_dimensions_for_xarray(entries);
}

}  // namespace shardtensor::internal
