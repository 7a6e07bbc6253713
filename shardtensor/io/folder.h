#pragma once

#include <optional>

#include "shardtensor/base/util/file.h"
#include "shardtensor/io/bytes.h"

namespace shardtensor::internal {

/// A file of metadata may have at most this many bytes.
inline constexpr int64_t kMaxMetadataBytes = 16 << 20;

/// Writes `bytes` at `offset`, or throws.
void write_or_fail(const FileDescriptor& file, int64_t offset, std::span<const std::byte> bytes);
/// Waits until all that was written to a file or folder is on the disk, or throws.
void sync_or_fail(const FileDescriptor& file);
/// Syncs as `sync_or_fail` does, but returns false and leaves `errno` set instead of throwing.
[[nodiscard]] bool try_sync(const FileDescriptor& file);

/// An open folder, which stays the same folder if it is renamed. A *key* is a path relative to it.
class Folder {
 public:
  /// Refers to the process's working folder.
  Folder();
  explicit Folder(const std::string& path);

  bool has_folder(const std::string& key) const;
  /// Opens a file to read, or returns null if there is none. It throws unless the file is a regular
  /// one.
  std::unique_ptr<ByteSource> open(const std::string& key) const;
  /// Returns the content of a file of metadata, or nothing if there is no such file.
  std::optional<std::string> text(const std::string& key) const;
  /// Returns a number that identifies what is at `key` now, and that changes if it is replaced. The
  /// key is looked up under the path by which this folder was opened.
  uint64_t identity_of(const std::string& key) const;
  /// Returns the sorted names in the folder at `key`.
  std::vector<std::string> names_in(const std::string& key) const;

  /// Writes a new file, creates the folders on the way to it, and syncs them all. The file is first
  /// made `spare_bytes` longer than its content, for later writes.
  void write(const std::string& key, std::span<const std::byte> bytes,
             int64_t spare_bytes = 0) const;
  void write(const std::string& key, const std::string& text, int64_t spare_bytes = 0) const {
    write(key, std::as_bytes(std::span(text)), spare_bytes);
  }
  /// Opens an existing file for writing.
  FileDescriptor open_to_write(const std::string& key) const;

 private:
  FileDescriptor descriptor_;
  std::string path_ = ".";
};

/// Joins two keys with a slash, or returns `name` if `parent` is empty.
std::string joined_key(const std::string& parent, const std::string& name);

}  // namespace shardtensor::internal
