#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace shardtensor::internal {

/// Makes this host see what other hosts have created, renamed or removed on the way to `path`.
///
/// An NFS client remembers each lookup, even a failed one, for up to a minute. It checks those of a
/// folder again when that folder is opened, so this opens every folder of the path in turn.
void refresh_path(const std::string& path);

/// Whether something is mounted at `path`, so that no rename can replace it.
bool is_mount_point(const std::string& path);

/// A file or pipe to read. Failures throw `kIo` in the name of `operation`.
class InputFile {
 public:
  InputFile(const char* operation, std::string path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  /// Returns how many bytes there were, which is fewer than asked only at the end.
  int64_t read(void* data, int64_t bytes);
  /// Unknown for a pipe.
  std::optional<int64_t> bytes_left() const;

 private:
  const char* operation_;
  std::string path_;
  int descriptor_ = -1;
};

/// A file that appears whole or not at all: until `commit`, whatever was at the path stays.
/// Failures throw `kIo` in the name of `operation`.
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
  std::string target_;     // `path_` with its links followed.
  std::string temporary_;  // Empty when writing straight to a device or pipe.
  int descriptor_ = -1;
};

}  // namespace shardtensor::internal
