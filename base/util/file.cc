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
    const FileDescriptor opened(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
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

FileDescriptor::~FileDescriptor() {
  if (number_ >= 0) ::close(number_);
}

int64_t FileDescriptor::read(std::optional<int64_t> offset, std::span<std::byte> into) const {
  int64_t done = 0;
  while (done < std::ssize(into)) {
    const std::span rest = into.subspan(done);
    const ssize_t got = offset ? pread(number_, rest.data(), rest.size(), *offset + done)
                               : ::read(number_, rest.data(), rest.size());
    if (got == 0) break;
    if (got < 0 && errno != EINTR) return -1;
    if (got > 0) done += got;
  }
  return done;
}

bool FileDescriptor::write(std::optional<int64_t> offset, std::span<const std::byte> bytes) const {
  for (int64_t done = 0; done < std::ssize(bytes);) {
    const std::span rest = bytes.subspan(done);
    const ssize_t put = offset ? pwrite(number_, rest.data(), rest.size(), *offset + done)
                               : ::write(number_, rest.data(), rest.size());
    if (put < 0 && errno != EINTR) return false;
    if (put > 0) done += put;
  }
  return true;
}

bool FileDescriptor::sync() const { return fsync(number_) == 0; }

bool FileDescriptor::close() { return ::close(std::exchange(number_, -1)) == 0; }

InputFile::InputFile(const char* operation, std::string path)
    : operation_(operation), path_(std::move(path)) {
  refresh_path(path_);
  file_ = FileDescriptor(open(path_.c_str(), O_RDONLY | O_CLOEXEC));
  if (file_.number() < 0) {
    fail(ErrorCode::kIo, "%s: cannot open \"%s\": %s; check the path", operation_, path_,
         last_error());
  }
}

int64_t InputFile::read(void* data, int64_t bytes) {
  const int64_t got =
      file_.read(FileDescriptor::kCurrentPosition, std::span(static_cast<std::byte*>(data), bytes));
  if (got < 0) {
    fail(ErrorCode::kIo, "%s: cannot read \"%s\": %s; check the path", operation_, path_,
         last_error());
  }
  return got;
}

std::optional<int64_t> InputFile::bytes_left() const {
  struct stat status = {};
  if (fstat(file_.number(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  return status.st_size - lseek(file_.number(), 0, SEEK_CUR);
}

OutputFile::OutputFile(const char* operation, std::string path)
    : operation_(operation), path_(std::move(path)) {
  refresh_path(path_);
  struct stat old = {};
  const bool exists = stat(path_.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {
    file_ = FileDescriptor(open(path_.c_str(), O_WRONLY | O_CLOEXEC));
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
    file_ = FileDescriptor(open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (exists && file_.number() >= 0) fchmod(file_.number(), old.st_mode & 0777);
  }
  if (file_.number() < 0) fail_write();
}

OutputFile::~OutputFile() {
  // NFS keeps a deleted file in its folder until it is closed.
  file_ = FileDescriptor();
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void OutputFile::write(const void* data, int64_t bytes) {
  if (!file_.write(FileDescriptor::kCurrentPosition,
                   std::span(static_cast<const std::byte*>(data), bytes)))
    fail_write();
}

void OutputFile::commit() {
  if (temporary_.empty()) return;
  if (!file_.sync() || !file_.close() || std::rename(temporary_.c_str(), target_.c_str()) != 0) {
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
