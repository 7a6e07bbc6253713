#include "shardtensor/io/staging.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "shardtensor/base/util/file.h"
#include "shardtensor/io/errors.h"

namespace shardtensor::internal {
namespace {

namespace fs = std::filesystem;

// NFS passes a lock on to its server only for a regular file that is open for writing.
constexpr const char* kLockKey = "lock";

// Returns `path` with its links followed, even if they point to nothing, so that a save replaces a
// link's target and keeps the link.
fs::path target_of(const std::string& path) {
  constexpr int kMaxLinks = 40;
  fs::path target = path;
  for (int links = 0; links < kMaxLinks; ++links) {
    target = fs::weakly_canonical(fs::absolute(target));
    if (!target.has_filename()) target = target.parent_path();
    if (!fs::is_symlink(target)) break;
    target = target.parent_path() / fs::read_symlink(target);
  }
  return target;
}

void rename_or_fail(const std::string& from, const std::string& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0)
    fail_system("cannot be replaced, since " + in_quotes(from) + " cannot be renamed");
}

FileDescriptor open_folder(const std::string& path) {
  return FileDescriptor(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
}

}  // namespace

std::string staging_path(const std::string& path) {
  fs::path target = target_of(path);
  return target.replace_filename("." + target.filename().string() + ".part");
}

void check_not_mounted(const std::string& path) {
  if (!is_mount_point(path)) return;
  fail_io("is a mount point, which cannot be replaced; %s",
          fs::is_directory(path) ? "save to a name within it" : "mount its folder instead");
}

bool is_system_file(std::string_view name) {
  constexpr std::array<std::string_view, 6> kNames = {".DS_Store", ".localized",  ".directory",
                                                      "Thumbs.db", "desktop.ini", "Desktop.ini"};
  // NFS and FUSE keep a file that was deleted while open under a prefix and a long number.
  const auto is_numbered = [&](std::string_view prefix) {
    return name.starts_with(prefix) && name.size() >= prefix.size() + 8 &&
           name.find_first_not_of("0123456789abcdef", prefix.size()) == std::string_view::npos;
  };
  return std::ranges::count(kNames, name) != 0 || name.starts_with("._") || is_numbered(".nfs") ||
         is_numbered(".fuse_hidden");
}

bool has_content(const std::string& path) {
  if (!fs::is_directory(path)) return fs::exists(path);
  return std::any_of(fs::directory_iterator(path), {}, [](const fs::directory_entry& entry) {
    return !is_system_file(entry.path().filename().string()) || entry.is_directory();
  });
}

std::string recovered_path(const std::string& path) {
  if (path.empty() || has_content(path)) return path;
  const std::string old = staging_path(path) + "/old";
  refresh_path(old);
  return has_content(old) ? old : path;
}

Staging::Staging(const std::string& path) : target_(target_of(path)), folder_(staging_path(path)) {
  constexpr int kMaxAttempts = 10;
  if (fs::exists(target_) && access(target_.c_str(), W_OK) != 0) fail_system("cannot be written");
  for (int attempt = 1; !try_lock(); ++attempt) {
    if (attempt == kMaxAttempts) fail_system("cannot be written through " + in_quotes(folder_));
  }
  clear();
}

Staging::~Staging() {
  try {
    clear();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next save tries again.
  }
  unlink(joined_key(folder_, kLockKey).c_str());
  // NFS keeps a deleted file in its folder until it is closed.
  lock_ = FileDescriptor();
  rmdir(folder_.c_str());
}

// Returns false if the attempt has to be repeated, because another save that was just ending has
// removed the lock file or the folder.
bool Staging::try_lock() {
  if (mkdir(folder_.c_str(), 0777) != 0 && errno != EEXIST)
    fail_system("cannot be written in " + in_quotes(fs::path(target_).parent_path().string()));
  const FileDescriptor folder = open_folder(folder_);
  if (folder.number() < 0) return false;
  lock_ = FileDescriptor(
      openat(folder.number(), kLockKey, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
  if (lock_.number() < 0) return false;
  // Other errors mean that the file system has no locks, which must not keep it from saving.
  if (flock(lock_.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    fail_io("is being written by another save; wait for that one");
  refresh_path(folder_);
  struct stat locked = {};
  struct stat named = {};
  return fstat(lock_.number(), &locked) == 0 &&
         stat(joined_key(folder_, kLockKey).c_str(), &named) == 0 && locked.st_ino == named.st_ino;
}

void Staging::clear() const {
  const std::string old = folder_ + "/old";
  if (!has_content(target_) && has_content(old)) {
    fs::remove_all(target_);
    rename_or_fail(old, target_);
  }
  fs::remove_all(old);
  fs::remove_all(joined_key(folder_, kStagedKey));
}

void Staging::publish() const {
  const std::string staged = joined_key(folder_, kStagedKey);
  struct stat old = {};
  const bool replaces = stat(target_.c_str(), &old) == 0;
  if (replaces) chmod(staged.c_str(), old.st_mode & 07777);
  if (!replaces || !S_ISDIR(old.st_mode)) {
    rename_or_fail(staged, target_);
  } else if (renameat2(AT_FDCWD, staged.c_str(), AT_FDCWD, target_.c_str(), RENAME_EXCHANGE) != 0) {
    rename_or_fail(target_, folder_ + "/old");
    sync_or_fail(open_folder(folder_));
    rename_or_fail(staged, target_);
  }
  const FileDescriptor parent = open_folder(fs::path(target_).parent_path());
  if (!try_sync(parent)) fail_system("has been written, but its folder cannot be synced");
}

}  // namespace shardtensor::internal
