#pragma once

#include "shardtensor/base/util/file.h"
#include "shardtensor/io/file_tree.h"

namespace shardtensor::internal {

/// Writes `bytes` at `offset`, or throws.
void write_or_fail(const FileDescriptor& file, int64_t offset, std::span<const std::byte> bytes);
/// Waits until all that was written to a file or folder is on the disk, or throws.
void sync_or_fail(const FileDescriptor& file);
/// Syncs as `sync_or_fail` does, but returns false and leaves `errno` set instead of throwing.
[[nodiscard]] bool try_sync(const FileDescriptor& file);

/// Creates a file under TMPDIR that goes when it is closed. If that fails, the result's number is
/// negative, and `errno` is set.
FileDescriptor open_temporary_file();

/// An open folder, which stays the same folder if it is renamed.
class Folder final : public FileTree {
 public:
  /// Refers to the process's working folder.
  Folder();
  explicit Folder(const std::string& path);

  bool has_folder(const std::string& key) const override;
  std::unique_ptr<ByteSource> open(const std::string& key) const override;
  std::vector<std::string> names_in(const std::string& key) const override;
  /// The key is looked up under the path by which this folder was opened.
  uint64_t identity_of(const std::string& key) const override;

  /// Writes a new file, creates the folders on the way to it, and syncs them all. The file is first
  /// made `spare_bytes` longer than its content, for later writes.
  void write(const std::string& key, std::span<const std::byte> bytes,
             int64_t spare_bytes = 0) const;
  void write(const std::string& key, const std::string& text, int64_t spare_bytes = 0) const {
    write(key, std::as_bytes(std::span(text)), spare_bytes);
  }
  /// Waits until the folder's list of names is on the disk.
  void sync() const { sync_or_fail(descriptor_); }
  /// Opens an existing file for writing.
  FileDescriptor open_to_write(const std::string& key) const;

 private:
  FileDescriptor descriptor_;
  std::string path_ = ".";
};

}  // namespace shardtensor::internal
