#include "shardtensor/base/util/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <random>
#include <system_error>
#include <utility>

#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

void open_each_folder(const std::filesystem::path& path) {
  std::filesystem::path folder;
  for (const std::filesystem::path& name : path) {
    folder /= name;
    const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor >= 0) close(descriptor);
  }
}

}  // namespace

void refresh_path(const std::string& path) {
  // A path that cannot be resolved is reported by whatever uses it next.
  std::error_code ignored;
  const std::filesystem::path given = std::filesystem::absolute(path, ignored);
  open_each_folder(given);
  const std::filesystem::path resolved = std::filesystem::weakly_canonical(given, ignored);
  if (resolved != given) open_each_folder(resolved);
}

bool is_mount_point(const std::string& path) {
  struct statx status = {};
  return statx(AT_FDCWD, path.c_str(), 0, 0, &status) == 0 &&
         (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
}

InputFile::InputFile(const char* operation, std::string path)
    : operation_(operation), path_(std::move(path)) {
  refresh_path(path_);
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) {
    fail(ErrorCode::kIo, "%s: cannot open \"%s\": %s; check the path", operation_, path_,
         last_error());
  }
}

InputFile::~InputFile() { close(descriptor_); }

int64_t InputFile::read(void* data, int64_t bytes) {
  int64_t done = 0;
  while (done < bytes) {
    const ssize_t got = ::read(descriptor_, static_cast<char*>(data) + done, bytes - done);
    if (got == 0) break;
    if (got < 0 && errno != EINTR) {
      fail(ErrorCode::kIo, "%s: cannot read \"%s\": %s; check the path", operation_, path_,
           last_error());
    }
    if (got > 0) done += got;
  }
  return done;
}

std::optional<int64_t> InputFile::bytes_left() const {
  struct stat status = {};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  return status.st_size - lseek(descriptor_, 0, SEEK_CUR);
}

OutputFile::OutputFile(const char* operation, std::string path)
    : operation_(operation), path_(std::move(path)) {
  refresh_path(path_);
  struct stat old = {};
  const bool exists = stat(path_.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC);
  } else if (is_mount_point(path_)) {
    fail(ErrorCode::kIo,
         "%s: \"%s\" is a mount point, which cannot be replaced; mount its folder instead",
         operation_, path_);
  } else if (!exists || access(path_.c_str(), W_OK) == 0) {
    std::error_code error;
    std::filesystem::path target = std::filesystem::canonical(path_, error);
    if (error) target = path_;
    target_ = target;
    std::random_device random;
    temporary_ = target.replace_filename(absl::StrFormat(".%08x%08x.part", random(), random()));
    descriptor_ = open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (exists && descriptor_ >= 0) fchmod(descriptor_, old.st_mode & 0777);
  }
  if (descriptor_ < 0) fail_write();
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void OutputFile::write(const void* data, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t put = ::write(descriptor_, static_cast<const char*>(data) + done, bytes - done);
    if (put < 0 && errno != EINTR) fail_write();
    if (put > 0) done += put;
  }
}

void OutputFile::commit() {
  if (temporary_.empty()) return;
  if (fsync(descriptor_) != 0 || close(std::exchange(descriptor_, -1)) != 0 ||
      std::rename(temporary_.c_str(), target_.c_str()) != 0) {
    fail_write();
  }
  temporary_.clear();
}

void OutputFile::fail_write() const {
  fail(ErrorCode::kIo,
       "%s: cannot write \"%s\": %s; check that its folder exists, is writable and has room",
       operation_, path_, last_error());
}

}  // namespace shardtensor::internal
