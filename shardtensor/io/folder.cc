#include "shardtensor/io/folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "shardtensor/io/errors.h"

namespace shardtensor::internal {
namespace {

constexpr int kAsFolder = O_RDONLY | O_DIRECTORY | O_CLOEXEC;

[[noreturn]] void fail_writing() { fail_system("cannot be written, so what was there stays"); }

class FileBytes final : public ByteSource {
 public:
  FileBytes(FileDescriptor file, int64_t size) : file_(std::move(file)), size_(size) {}

  int64_t size() const override { return size_; }

  void read(int64_t offset, std::span<std::byte> into) const override {
    const int64_t got = file_.read(offset, into);
    if (got < 0) fail_system("cannot be read");
    if (got < std::ssize(into)) fail_io("became shorter while it was read; try again");
  }

 private:
  FileDescriptor file_;
  int64_t size_;
};

}  // namespace

void write_or_fail(const FileDescriptor& file, int64_t offset, std::span<const std::byte> bytes) {
  if (!file.write(offset, bytes)) fail_writing();
}

bool try_sync(const FileDescriptor& file) {
  // Some file systems cannot sync a folder.
  return file.sync() || errno == EINVAL;
}

void sync_or_fail(const FileDescriptor& file) {
  if (!try_sync(file)) fail_writing();
}

FileDescriptor open_temporary_file() {
  std::error_code error;
  std::string path = std::filesystem::temp_directory_path(error) / "shardtensor.XXXXXX";
  errno = error.value();
  FileDescriptor file(error ? -1 : mkostemp(path.data(), O_CLOEXEC));
  if (file.number() >= 0) unlink(path.c_str());
  return file;
}

Folder::Folder() : descriptor_(AT_FDCWD) {}

Folder::Folder(const std::string& path) : descriptor_(::open(path.c_str(), kAsFolder)) {
  if (descriptor_.number() < 0) fail_system("cannot be opened, as it has to be by every rank");
  path_ = std::filesystem::absolute(path);
}

uint64_t Folder::identity_of(const std::string& key) const {
  struct stat status = {};
  return stat(joined_key(path_, key).c_str(), &status) == 0 ? status.st_ino : 0;
}

bool Folder::has_folder(const std::string& key) const {
  struct stat status = {};
  return fstatat(descriptor_.number(), key.c_str(), &status, 0) == 0 && S_ISDIR(status.st_mode);
}

std::unique_ptr<ByteSource> Folder::open(const std::string& key) const {
  // Without O_NONBLOCK, opening a pipe would block.
  FileDescriptor file(openat(descriptor_.number(), key.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status = {};
  if (file.number() < 0 && errno == ENOENT) {
    if (fstatat(descriptor_.number(), key.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0)
      return nullptr;
    fail_io("has a broken link at %s; restore what it points to", in_quotes(key));
  }
  if (file.number() < 0 || fstat(file.number(), &status) != 0)
    fail_system("cannot be opened at " + in_quotes(key));
  if (!S_ISREG(status.st_mode))
    fail_io("needs a regular file at %s, and not a pipe or a folder", in_quotes(key));
  return std::make_unique<FileBytes>(std::move(file), status.st_size);
}

std::vector<std::string> Folder::names_in(const std::string& key) const {
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(
      fdopendir(openat(descriptor_.number(), joined_key(key, ".").c_str(), kAsFolder)), closedir);
  if (listing == nullptr) fail_system("cannot be listed at " + in_quotes(key));
  std::vector<std::string> names;
  while (const dirent* entry = readdir(listing.get())) {
    const std::string name = entry->d_name;
    if (name != "." && name != "..") names.push_back(name);
  }
  std::ranges::sort(names);
  return names;
}

void Folder::write(const std::string& key, std::span<const std::byte> bytes,
                   int64_t spare_bytes) const {
  const int root = descriptor_.number();
  const auto sync_parent = [&](size_t end) {
    const size_t slash = key.rfind('/', end - 1);
    sync_or_fail(FileDescriptor(
        openat(root, slash == std::string::npos ? "." : key.substr(0, slash).c_str(), kAsFolder)));
  };
  for (size_t slash = key.find('/'); slash != std::string::npos; slash = key.find('/', slash + 1)) {
    if (mkdirat(root, key.substr(0, slash).c_str(), 0777) == 0) {
      sync_parent(slash);
    } else if (errno != EEXIST) {
      fail_writing();
    }
  }
  const FileDescriptor file(
      openat(root, key.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (file.number() < 0) fail_writing();
  if (spare_bytes > 0 && ftruncate(file.number(), std::ssize(bytes) + spare_bytes) != 0)
    fail_writing();
  write_or_fail(file, 0, bytes);
  sync_or_fail(file);
  sync_parent(key.size());
}

FileDescriptor Folder::open_to_write(const std::string& key) const {
  FileDescriptor file(openat(descriptor_.number(), key.c_str(), O_WRONLY | O_CLOEXEC));
  if (file.number() < 0) fail_writing();
  return file;
}

}  // namespace shardtensor::internal
