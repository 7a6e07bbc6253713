#include "shardtensor/io/formats/zarr_dimensions.h"

#include <algorithm>
#include <map>
#include <set>

namespace shardtensor::internal {
namespace {

// Returns the part of an entry's name up to and with its last slash.
std::string group_prefix_of(const StoredEntry& entry) {
  return entry.name.substr(0, entry.name.rfind('/') + 1);
}

// Keeps the length that each name of a dimension has in each group.
class DimensionLengths {
 public:
  explicit DimensionLengths(const LengthsByDimension& existing) : by_group_{{"", existing}} {
    for (const auto& [name, length] : existing) in_any_group_[name].insert(length);
  }

  void add_member(const StoredEntry& entry) {
    const std::string prefix = group_prefix_of(entry);
    const std::string own = entry.name.substr(prefix.size());
    // A default name must not turn a member into a coordinate.
    if (entry.dimension_names != std::vector{own}) in_any_group_[own].insert(kNoLength);
    if (entry.shape.empty() && (entry.is_array || entry.is_text))
      by_group_[prefix][own] = kNoLength;
  }

  // A given name may have another length in another group, as it may in NetCDF.
  std::string add_given(const StoredEntry& entry, std::string name, int64_t length) {
    LengthsByDimension& lengths = by_group_[group_prefix_of(entry)];
    while (lengths.try_emplace(name, length).first->second != length)
      name += "_" + std::to_string(length);
    in_any_group_[name].insert(length);
    return name;
  }

  // A default name has one length in all groups, which xarray's `open_datatree` needs.
  std::string add_default(const StoredEntry& entry, int dim) {
    const int64_t length = entry.shape[dim];
    std::string name = default_dimension_name(dim);
    const auto is_other = [&](int64_t known) { return known != length; };
    while (std::ranges::any_of(in_any_group_[name], is_other) ||
           std::ranges::count(entry.dimension_names, name) > 0)
      name += "_" + std::to_string(length);
    in_any_group_[name].insert(length);
    return name;
  }

 private:
  static constexpr int64_t kNoLength = -1;

  std::map<std::string, LengthsByDimension> by_group_;
  std::map<std::string, std::set<int64_t>> in_any_group_;
};

}  // namespace

std::string default_dimension_name(size_t dim) { return "dim_" + std::to_string(dim); }

void name_dimensions_for_xarray(std::span<StoredEntry> entries,
                                const LengthsByDimension& existing) {
  DimensionLengths lengths(existing);
  for (const StoredEntry& entry : entries) lengths.add_member(entry);
  for (StoredEntry& entry : entries) {
    entry.dimension_names.resize(entry.shape.size());
    for (int dim = 0; dim < entry.shape.size(); ++dim) {
      std::string& name = entry.dimension_names[dim];
      if (!name.empty()) name = lengths.add_given(entry, name, entry.shape[dim]);
    }
  }
  for (StoredEntry& entry : entries) {
    for (int dim = 0; dim < entry.shape.size(); ++dim) {
      std::string& name = entry.dimension_names[dim];
      if (name.empty()) name = lengths.add_default(entry, dim);
    }
  }
}

bool has_only_default_dimensions(const StoredEntry& array) {
  for (size_t dim = 0; dim < array.dimension_names.size(); ++dim) {
    const std::string& name = array.dimension_names[dim];
    if (!name.empty() && !name.starts_with(default_dimension_name(dim))) return false;
  }
  return true;
}

}  // namespace shardtensor::internal
