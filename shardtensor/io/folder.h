#pragma once

#include <optional>

#include "shardtensor/io/bytes.h"

namespace shardtensor::internal {

/// Of a file of metadata.
inline constexpr int64_t kLongestText = 16 << 20;

/// Owns an open file, or nothing if negative.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int number() const { return number_; }
  void write(int64_t offset, std::span<const std::byte> bytes) const;
  /// Waits until all that was written is on the disk.
  void sync() const;

 private:
  int number_;
};

/// An open folder, which stays the same one if it is renamed. A *key* is a path from it.
class Folder {
 public:
  /// The current folder.
  Folder();
  explicit Folder(const std::string& path);

  bool has_folder(const std::string& key) const;
  /// Null if there is none such. Throws unless it is a regular file.
  std::unique_ptr<Bytes> open(const std::string& key) const;
  /// Of a file of limited size.
  std::optional<std::string> text(const std::string& key) const;
  /// Tells what is at `key` now, under the path that this was opened by, from anything that
  /// replaces it.
  uint64_t identity_of(const std::string& key) const;
  /// Sorted.
  std::vector<std::string> names_in(const std::string& key) const;

  /// Makes the folders on the way to a new file too, and syncs them all. The file is first given
  /// `room` more bytes, for later writes.
  void write(const std::string& key, std::span<const std::byte> bytes, int64_t room = 0) const;
  void write(const std::string& key, const std::string& text, int64_t room = 0) const {
    write(key, std::as_bytes(std::span(text)), room);
  }
  /// An existing file.
  Descriptor open_to_write(const std::string& key) const;

 private:
  Descriptor descriptor_;
  std::string path_ = ".";
};

/// With a slash between, unless `parent` is empty.
std::string joined_key(const std::string& parent, const std::string& name);

}  // namespace shardtensor::internal
