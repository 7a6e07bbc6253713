#include "examples/series/files.h"

#include <absl/strings/str_format.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "shardtensor/base/error.h"

namespace examples {
namespace {

[[noreturn]] void fail_file(const char* flag, const char* verb, const std::string& path, int error,
                            const char* remedy) {
  throw shardtensor::Error(shardtensor::ErrorCode::kIo,
                           absl::StrFormat("%s: cannot %s \"%s\": %s; %s", flag, verb, path,
                                           std::generic_category().message(error), remedy));
}

[[noreturn]] void fail_write(const char* flag, const std::string& path, int error) {
  fail_file(flag, "write", path, error, "check that its folder exists, is writable and has room");
}

}  // namespace

std::string read_file(const char* flag, const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) fail_file(flag, "open", path, errno, "check the path");
  std::string bytes;
  std::array<char, 1 << 16> block = {};
  while (file.read(block.data(), block.size()).gcount() > 0)
    bytes.append(block.data(), file.gcount());
  if (file.bad()) fail_file(flag, "read", path, errno, "check the path");
  return bytes;
}

void write_file(const char* flag, const std::string& path, const std::string& bytes) {
  std::ofstream file(path, std::ios::binary);
  file << bytes;
  file.close();
  if (!file) fail_write(flag, path, errno);
}

void check_writable(const char* flag, const std::string& path) {
  struct statx status = {};
  if (statx(AT_FDCWD, path.c_str(), 0, STATX_TYPE, &status) == 0) {
    if (S_ISDIR(status.stx_mode)) fail_write(flag, path, EISDIR);
    if (access(path.c_str(), W_OK) != 0) fail_write(flag, path, errno);
    if (!S_ISREG(status.stx_mode)) return;
    // `save_npy` replaces a file by renaming another, which cannot be done to a mount point.
    if ((status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0) {
      throw shardtensor::Error(
          shardtensor::ErrorCode::kIo,
          absl::StrFormat(
              "%s: \"%s\" is a mount point, which cannot be replaced; mount its folder instead",
              flag, path));
    }
  }
  const std::string folder = path.substr(0, path.rfind('/') + 1) + ".";
  if (access(folder.c_str(), W_OK) != 0) fail_write(flag, path, errno);
}

}  // namespace examples
