#include "shardtensor/io/store.h"

#include <absl/strings/str_split.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "shardtensor/io/data/attributes.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/recognition.h"
#include "shardtensor/io/formats/texts.h"
#include "shardtensor/io/staging.h"

namespace shardtensor::internal {
namespace {

// Links can make a group its own member, so a listing is limited in depth and length.
constexpr int kMaxGroupDepth = 32;
constexpr size_t kMaxEntries = 1000000;

std::unique_ptr<StoreNode> open_file(const std::string& path) {
  std::unique_ptr<ByteSource> file = Folder().open(path);
  if (file == nullptr) {
    fail_io("does not exist; %s",
            path.find('*') != std::string::npos
                ? "a dataset reader takes a folder, and a wildcard in its option .pattern"
                : "check the path");
  }
  switch (recognize_format(*file)) {
    case FileFormat::kNpy:
      return open_npy(std::move(file));
    case FileFormat::kZip:
      return open_zip(path);
    case FileFormat::kHdf5:
      return open_hdf5(path);
    case FileFormat::kClassicNetcdf:
      return open_classic_netcdf(path);
    case FileFormat::kSafetensors:
      return open_safetensors(std::move(file));
    case FileFormat::kJson:
      break;
  }
  for (const char* name : {"zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata"}) {
    if (std::filesystem::path(path).filename() == name)
      fail_io("is the metadata of a Zarr store; name the folder that it is in");
  }
  return open_safetensors_index(path);
}

std::unique_ptr<StoreNode> open_store_folder(const std::string& path) {
  const auto folder = std::make_shared<const Folder>(path);
  if (std::unique_ptr<StoreNode> stored = open_zarr(folder, "")) return stored;
  if (std::unique_ptr<StoreNode> stored = open_memmaps(folder, "")) return stored;
  // Hugging Face gives a model's weights these names. The last is opened for its error's advice.
  for (const char* name :
       {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"}) {
    if (folder->open(name) == nullptr) continue;
    std::unique_ptr<StoreNode> stored;
    with_error_subject("has a file " + in_quotes(name) + " that",
                       [&] { stored = open_file(joined_key(path, name)); });
    return stored;
  }
  fail_io(
      "is a folder with no zarr.json, .zarray, .zgroup, meta.json, model.safetensors or "
      "model.safetensors.index.json; name a Zarr array or group, or a file, or open a folder of "
      "files with a dataset reader");
}

// Describes a member, and sets `opened` to it if it can be opened.
StoredEntry describe_member(const StoreNode& group, const std::string& name,
                            std::unique_ptr<StoreNode>& opened) {
  StoredEntry entry;
  try {
    opened = open_below(group, name);
    return opened->entry();
  } catch (const Error& error) {
    entry.problem = error.what();
  }
  if (!cannot_be_tensor(entry.problem)) return entry;
  try {
    if (const std::optional<TextArray> array = read_texts_below(group, name)) {
      entry = array->entry;
      entry.is_array = false;
      entry.is_text = true;
      entry.problem = "holds texts, which no dtype matches";
    }
  } catch (const Error& error) {
    entry.problem = error.what();
  }
  return entry;
}

void list_below(const StoreNode& group, const std::string& prefix, int depth,
                std::vector<StoredEntry>& entries) {
  for (const std::string& name : group.members()) {
    if (depth == kMaxGroupDepth || entries.size() == kMaxEntries)
      fail_io("has groups more than %d deep, or over %d members; look for a link that makes a loop",
              kMaxGroupDepth, kMaxEntries);
    std::unique_ptr<StoreNode> member;
    StoredEntry entry = describe_member(group, name, member);
    entry.name = joined_key(prefix, name);
    entries.push_back(entry);
    if (member != nullptr) list_below(*member, entry.name, depth + 1, entries);
  }
}

}  // namespace

void StoreNode::read(const Box& /*box*/, const Region& /*to*/) const {
  fail_io("is a group; name an array within it");
}

void StoreNode::verify() const {
  if (checksum_term(0, 1) != 0) fail_overall_checksum();
}

void fail_overall_checksum() { fail_io("fails its CRC-32 checksum; write or copy it again"); }

std::unique_ptr<StoreNode> StoreNode::open(const std::string& /*name*/) const { return nullptr; }

std::unique_ptr<StoreNode> open_below(const StoreNode& stored, const std::string& member,
                                      bool may_be_missing) {
  std::unique_ptr<StoreNode> found;
  const std::vector<std::string> names = absl::StrSplit(member, '/', absl::SkipEmpty());
  for (const std::string& name : names) {
    if (name == "." || name == ".." || name.find('\0') != std::string::npos)
      fail_io("has a name that leaves the store; use one without %s", in_quotes(name));
    const StoreNode& group = found != nullptr ? *found : stored;
    std::unique_ptr<StoreNode> next = group.open(name);
    if (next == nullptr && may_be_missing) return nullptr;
    if (next == nullptr)
      fail_io("is missing: there is no %s among the members, which are %s", in_quotes(name),
              quoted_list(group.members()));
    found = std::move(next);
  }
  if (found == nullptr) fail_io("has an empty name; give one that is not");
  return found;
}

std::unique_ptr<StoreNode> open_stored(const std::string& path, const std::string& member) {
  const std::string found = recovered_path(path);
  std::unique_ptr<StoreNode> stored =
      Folder().has_folder(found) ? open_store_folder(found) : open_file(found);
  return member.find_first_not_of('/') == std::string::npos ? std::move(stored)
                                                            : open_below(*stored, member);
}

bool cannot_be_tensor(std::string_view problem) {
  // Only the start is compared, since the rest may quote the file.
  constexpr std::string_view kStarts[] = {"holds elements that no dtype matches",
                                          "holds texts",
                                          "has more than",
                                          "holds a compound type",
                                          "is a named type",
                                          "is a nested tensor"};
  return std::ranges::any_of(kStarts,
                             [&](std::string_view start) { return problem.starts_with(start); });
}

std::optional<TextArray> read_texts_below(const StoreNode& group, const std::string& member) {
  const size_t slash = member.rfind('/');
  std::optional<TextArray> array =
      slash == std::string::npos
          ? group.read_texts(member)
          : open_below(group, member.substr(0, slash))->read_texts(member.substr(slash + 1));
  if (array) check_texts(array->texts);
  return array;
}

StoredEntry entry_of_member(const StoreNode& group, const std::string& name) {
  std::unique_ptr<StoreNode> unused;
  StoredEntry entry = describe_member(group, name, unused);
  entry.name = name;
  return entry;
}

std::vector<StoredEntry> entries_of(const StoreNode& stored) {
  std::vector<StoredEntry> entries = {stored.entry()};
  list_below(stored, "", 0, entries);
  return entries;
}

void fail_member(const StoreNode& group, const StoredEntry& entry, const std::string& name) {
  const std::string subject = "has a member " + in_quotes(name) + " that";
  with_error_subject(subject, [&] {
    try {
      open_below(group, entry.name);
    } catch (const Error& error) {
      if (!cannot_be_tensor(error.what())) throw;
      // The problem may be that the texts are damaged.
      read_texts_below(group, entry.name);
    }
  });
  fail_io("%s %s", subject, entry.problem);
}

std::unique_ptr<StoreNode> only_array(std::unique_ptr<StoreNode> stored) {
  if (stored->entry().is_array) return stored;
  return open_below(*stored, name_of_only_array(entries_of(*stored)));
}

bool is_dimension_coordinate(const StoredEntry& entry) {
  return entry.dimension_names == std::vector{entry.name.substr(entry.name.rfind('/') + 1)};
}

std::vector<std::string> names_of_data_arrays(const std::vector<StoredEntry>& entries) {
  std::set<std::string> coordinates;
  for (const StoredEntry& entry : entries) {
    const std::string listed = attribute_text(entry.attributes, "coordinates");
    coordinates.merge(std::set<std::string>(absl::StrSplit(listed, ' ', absl::SkipEmpty())));
  }
  std::vector<std::string> names;
  for (const StoredEntry& entry : entries) {
    if ((entry.is_array || !entry.problem.empty()) && !entry.is_text &&
        !is_dimension_coordinate(entry) && !coordinates.contains(entry.name))
      names.push_back(entry.name);
  }
  return names;
}

std::string name_of_only_array(const std::vector<StoredEntry>& entries) {
  std::vector<std::string> names;
  for (const StoredEntry& entry : entries) {
    if (entry.is_array || !entry.problem.empty()) names.push_back(entry.name);
  }
  if (names.size() == 1) return names[0];
  const std::vector<std::string> of_data = names_of_data_arrays(entries);
  if (of_data.size() != 1)
    fail_io("is a group, whose arrays are %s; name one as the member", quoted_list(names));
  return of_data[0];
}

}  // namespace shardtensor::internal
