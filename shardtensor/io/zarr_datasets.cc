#include "shardtensor/io/zarr_datasets.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <filesystem>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/cf_encoding.h"
#include "shardtensor/io/formats/zarr_dimensions.h"
#include "shardtensor/io/named_arrays.h"

namespace shardtensor::internal {
namespace {

bool has_dimensions_of(const StoredEntry& array, const StoredEntry& coordinate) {
  return std::ranges::all_of(coordinate.dimension_names, [&](const std::string& name) {
    return std::ranges::count(array.dimension_names, name) != 0;
  });
}

// Returns an entry that names only those of its first dimensions that the user has named.
StoredEntry partly_named_entry(const NamedArray& array, const WriteOptions& options,
                               bool is_coordinate) {
  StoredEntry entry = {.name = member_key(array.name),
                       .is_array = true,
                       .shape = array.values.shape(),
                       .dtype = array.values.dtype()};
  std::vector<std::string> names = array.dimensions;
  if (names.empty() && is_coordinate && entry.shape.size() == 1) names = {array.name};
  if (names.empty() && entry.shape.size() >= std::ssize(options.dimensions))
    names = options.dimensions;
  for (const std::string& name : names) entry.dimension_names.push_back(member_key(name));
  return entry;
}

// Throws if a name that the user gave to a dimension has two lengths, or is that of a single
// number.
void check_given_dimensions(const std::vector<StoredEntry>& entries, LengthsByDimension lengths) {
  std::map<std::string, std::string> first_users;
  for (const auto& [name, length] : lengths) first_users[name] = "the group";
  for (const StoredEntry& entry : entries) {
    for (int dim = 0; const std::string& name : entry.dimension_names) {
      const int64_t length = entry.shape[dim++];
      const std::string& first = first_users.try_emplace(name, in_quotes(entry.name)).first->second;
      if (lengths.try_emplace(name, length).first->second == length) continue;
      fail_argument(
          "cannot have the dimension %s with the length %d in %s, and with the length %d in "
          "%s; check the order of the names, or give one of them dimensions of its own",
          in_quotes(name), length, in_quotes(entry.name), lengths.at(name), first);
    }
  }
  for (const StoredEntry& entry : entries) {
    if (entry.shape.empty() && lengths.contains(entry.name))
      fail_argument("cannot have a single number named after the dimension %s; rename one",
                    in_quotes(entry.name));
  }
}

void check_coordinate(const StoredEntry& coordinate, std::span<const StoredEntry> arrays) {
  if (std::ranges::none_of(
          arrays, [&](const StoredEntry& array) { return has_dimensions_of(array, coordinate); })) {
    fail_argument(
        "cannot have the coordinate %s along %s, since no array has those dimensions; name the "
        "dimensions of both",
        in_quotes(coordinate.name), quoted_list(coordinate.dimension_names));
  }
  if (!is_dimension_coordinate(coordinate) && coordinate.name.find(' ') != std::string::npos) {
    fail_argument(
        "cannot have a space in the coordinate %s, since it is not named after its dimension; "
        "rename it",
        in_quotes(coordinate.name));
  }
}

// Returns the JSON of an array's attributes, which list its other coordinates as CF has it.
std::string attributes_with_coordinates(StoredEntry entry, Attributes attributes,
                                        std::span<const StoredEntry> coordinates) {
  std::vector<std::string> names;
  if (attributes.contains("coordinates")) names.push_back(attributes.at("coordinates").text());
  for (const StoredEntry& coordinate : coordinates) {
    if (!is_dimension_coordinate(coordinate) && has_dimensions_of(entry, coordinate))
      names.push_back(coordinate.name);
  }
  if (!names.empty()) attributes["coordinates"] = absl::StrJoin(names, " ");
  if (attributes.empty()) return "{}";
  entry.attributes = format_attributes(attributes);
  return attributes_for_zarr3(entry);
}

}  // namespace

std::vector<StoredEntry> dataset_entries(const std::vector<NamedArray>& arrays,
                                         const WriteOptions& options,
                                         const LengthsByDimension& lengths) {
  const std::vector<NamedArray> all = joined_arrays(arrays, options.coordinates);
  std::vector<StoredEntry> entries;
  entries.reserve(all.size());
  for (const NamedArray& array : all)
    entries.push_back(partly_named_entry(array, options, entries.size() >= arrays.size()));
  if (std::ranges::all_of(arrays, [&](const NamedArray& array) {
        return array.values.ndim() < std::ssize(options.dimensions);
      })) {
    fail_argument("cannot have the dimensions %s, since no array has so many; give fewer",
                  quoted_list(options.dimensions));
  }
  check_given_dimensions(entries, lengths);
  name_dimensions_for_xarray(entries, lengths);

  const std::span<StoredEntry> variables = std::span(entries).first(arrays.size());
  const std::span<const StoredEntry> coordinates = std::span(entries).subspan(arrays.size());
  for (const StoredEntry& coordinate : coordinates) check_coordinate(coordinate, variables);
  for (size_t index = 0; index < entries.size(); ++index) {
    StoredEntry& entry = entries[index];
    entry.attributes = attributes_with_coordinates(
        entry, all[index].attributes, index < arrays.size() ? coordinates : coordinates.first(0));
  }

  // Chunks that suit no array go to the first, whose writer then refuses them.
  const auto suits = [&](const StoredEntry& entry) {
    return entry.shape.size() == options.chunks.size();
  };
  for (StoredEntry& entry : variables) {
    if (suits(entry)) entry.chunks = options.chunks;
  }
  if (std::ranges::none_of(variables, suits)) entries[0].chunks = options.chunks;
  return entries;
}

std::string stored_member_name(const std::string& path, const std::string& member) {
  const std::string key = member_key(member);
  std::error_code ignored;
  return key != member &&
                 std::filesystem::exists(std::filesystem::path(path) / key / "zarr.json", ignored)
             ? key
             : member;
}

}  // namespace shardtensor::internal
