#include "shardtensor/io/store.h"

#include <absl/strings/str_split.h>

#include <algorithm>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/staging.h"

namespace shardtensor::internal {
namespace {

// Links can make a group its own member, so a listing is limited in depth and length.
constexpr int kMaxGroupDepth = 32;
constexpr size_t kMaxEntries = 1000000;

std::unique_ptr<StoreNode> open_file(const std::string& path) {
  if (Folder().has_folder(path)) {
    const auto folder = std::make_shared<const Folder>(path);
    std::unique_ptr<StoreNode> stored = open_zarr(folder, "");
    if (stored == nullptr) stored = open_memmaps(folder, "");
    if (stored == nullptr)
      fail_io(
          "is a folder with no zarr.json, .zarray, .zgroup or meta.json; name a Zarr array or "
          "group");
    return stored;
  }
  std::unique_ptr<ByteSource> file = Folder().open(path);
  if (file == nullptr) fail_io("does not exist; check the path");
  const auto has_at = [&](int64_t offset, std::string_view mark) {
    std::string found(mark.size(), '\0');
    if (offset + std::ssize(mark) <= file->size())
      file->read(offset, std::as_writable_bytes(std::span(found)));
    return found == mark;
  };
  // A safetensors file starts with the length of its header, in 8 bytes of which the last 4 are 0.
  if (has_at(4, std::string_view("\0\0\0\0{", 5)) && !has_at(0, "CDF"))
    return open_safetensors(std::move(file));
  if (path.ends_with(".index.json")) return open_safetensors_index(path);
  if (has_at(0, "\x93NUM")) return open_npy(std::move(file));
  if (has_at(0, "PK")) return open_npz(path);
  if (has_at(0, "CDF\x01") || has_at(0, "CDF\x02") || has_at(0, "CDF\x05"))
    return open_classic_netcdf(path);
  // An HDF5 file may start with a user block, whose size is 512 bytes or a larger power of two.
  for (int64_t offset = 0; offset < file->size(); offset = std::max<int64_t>(2 * offset, 512)) {
    if (has_at(offset, "\x89HDF\r\n\x1a\n")) return open_hdf5(path);
  }
  fail_io("%s; name a Zarr folder, or a .npy, .npz or HDF5 file",
          file->size() == 0 ? "is empty" : "is of no known format");
}

void list_below(const StoreNode& group, const std::string& prefix, int depth,
                std::vector<StoredEntry>& entries) {
  for (const std::string& name : group.members()) {
    if (depth == kMaxGroupDepth || entries.size() == kMaxEntries)
      fail_io("has groups more than %d deep, or over %d members; look for a link that makes a loop",
              kMaxGroupDepth, kMaxEntries);
    std::unique_ptr<StoreNode> member;
    StoredEntry entry = {joined_key(prefix, name)};
    try {
      member = open_below(group, name);
      entry = member->entry();
      entry.name = joined_key(prefix, name);
    } catch (const Error& error) {
      entry.problem = error.what();
    }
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
  std::unique_ptr<StoreNode> stored = open_file(recovered_path(path));
  return member.find_first_not_of('/') == std::string::npos ? std::move(stored)
                                                            : open_below(*stored, member);
}

std::vector<StoredEntry> entries_of(const StoreNode& stored) {
  std::vector<StoredEntry> entries = {stored.entry()};
  list_below(stored, "", 0, entries);
  return entries;
}

void fail_member(const StoreNode& group, const StoredEntry& entry, const std::string& name) {
  const std::string subject = "has a member " + in_quotes(name) + " that";
  with_error_subject(subject, [&] { open_below(group, entry.name); });
  fail_io("%s %s", subject, entry.problem);
}

std::unique_ptr<StoreNode> only_array(std::unique_ptr<StoreNode> stored) {
  if (stored->entry().is_array) return stored;
  std::vector<std::string> names;
  for (const StoredEntry& entry : entries_of(*stored)) {
    if (entry.is_array || !entry.problem.empty()) names.push_back(entry.name);
  }
  if (names.size() != 1)
    fail_io("is a group, whose arrays are %s; name one as the member", quoted_list(names));
  return open_below(*stored, names[0]);
}

}  // namespace shardtensor::internal
