#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace shardtensor::internal {

/// Makes this host see what other hosts have created, renamed or removed on the way to `path`.
///
/// An NFS client remembers each lookup, even a failed one, for up to a minute. It checks a folder's
/// lookups again when that folder is opened, so this function opens every folder of the path in
/// turn.
void refresh_path(const std::string& path);

/// Returns whether something is mounted at `path`, so that no rename can replace it.
bool is_mount_point(const std::string& path);

/// This class reads a file or pipe. Failures throw `kIo`, naming `operation`.
class InputFile {
 public:
  InputFile(const char* operation, std::string path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  /// Returns the number of bytes read, which is less than `bytes` only at the end of the file.
  int64_t read(void* data, int64_t bytes);
  /// Returns the number of unread bytes, or nothing for a pipe.
  std::optional<int64_t> bytes_left() const;

 private:
  const char* operation_;
  std::string path_;
  int descriptor_ = -1;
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
  int descriptor_ = -1;
};

}  // namespace shardtensor::internal
