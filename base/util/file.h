#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "shardtensor/base/export.h"

namespace shardtensor::internal {

/// Makes this host see what other hosts have created, renamed or removed on the way to `path`.
///
/// An NFS client remembers each lookup, even a failed one, for up to a minute. It checks a folder's
/// lookups again when that folder is opened, so this function opens every folder of the path in
/// turn.
SHARDTENSOR_EXPORT void refresh_path(const std::string& path);

/// Returns whether something is mounted at `path`, so that no rename can replace it.
SHARDTENSOR_EXPORT bool is_mount_point(const std::string& path);

/// This class owns an open file descriptor, or nothing if its number is negative. Its calls do not
/// throw: they leave `errno` set, so that each caller can word its own error.
class FileDescriptor {
 public:
  /// As an offset, this stands for the file's own position, which is all that a pipe has.
  static constexpr std::optional<int64_t> kCurrentPosition = std::nullopt;

  explicit FileDescriptor(int number = -1) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  SHARDTENSOR_EXPORT ~FileDescriptor();

  int number() const { return number_; }

  /// Returns the number of bytes read, which falls short only at the end of the file, or -1.
  [[nodiscard]] SHARDTENSOR_EXPORT int64_t read(std::optional<int64_t> offset,
                                                std::span<std::byte> into) const;
  /// Returns whether all of `bytes` were written.
  [[nodiscard]] SHARDTENSOR_EXPORT bool write(std::optional<int64_t> offset,
                                              std::span<const std::byte> bytes) const;
  /// Waits until all that was written is on the disk, and returns whether that succeeded.
  [[nodiscard]] SHARDTENSOR_EXPORT bool sync() const;
  /// Closes the file now, and returns whether that succeeded.
  [[nodiscard]] bool close();

 private:
  int number_;
};

/// This class reads a file or pipe. Failures throw `kIo`, naming `operation`.
class InputFile {
 public:
  InputFile(const char* operation, std::string path);

  /// Returns the number of bytes read, which is less than `bytes` only at the end of the file.
  int64_t read(void* data, int64_t bytes);
  /// Returns the number of unread bytes, or nothing for a pipe.
  std::optional<int64_t> bytes_left() const;

 private:
  const char* operation_;
  std::string path_;
  FileDescriptor file_;
};

/// This class writes a file that appears whole or not at all: whatever was at the path stays until
/// `commit`. Failures throw `kIo`, naming `operation`.
class OutputFile {
 public:
  OutputFile(const char* operation, std::string path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(const void* data, int64_t bytes);
  void commit();

 private:
  [[noreturn]] void fail_write() const;

  const char* operation_;
  std::string path_;
  std::string target_;     // This is `path_` with its links followed.
  std::string temporary_;  // This is empty when writing straight to a device or pipe.
  FileDescriptor file_;
};

}  // namespace shardtensor::internal
