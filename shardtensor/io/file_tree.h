#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/io/bytes.h"

namespace shardtensor::internal {

/// A file of metadata may have at most this many bytes.
inline constexpr int64_t kMaxMetadataBytes = 16 << 20;

/// The files and folders below one root, which is a folder or a zip archive. A *key* is a path
/// relative to that root.
class FileTree {
 public:
  virtual ~FileTree() = default;

  virtual bool has_folder(const std::string& key) const = 0;
  /// Opens a file to read, or returns null if there is none. It throws unless the file is a regular
  /// one.
  virtual std::unique_ptr<ByteSource> open(const std::string& key) const = 0;
  /// Returns the sorted names in the folder at `key`.
  virtual std::vector<std::string> names_in(const std::string& key) const = 0;
  /// Returns a number that identifies what is at `key` now, and that changes if it is replaced.
  virtual uint64_t identity_of(const std::string& key) const = 0;

  /// Returns the content of a file of metadata, or nothing if there is no such file.
  std::optional<std::string> text(const std::string& key) const;
};

/// Joins two keys with a slash, or returns `name` if `parent` is empty.
std::string joined_key(const std::string& parent, const std::string& name);

}  // namespace shardtensor::internal
