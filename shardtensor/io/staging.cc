#include "shardtensor/io/staging.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>

#include "shardtensor/io/problems.h"

namespace shardtensor::internal {
namespace {

namespace fs = std::filesystem;

// With links followed, even to nothing, so that they stay links.
fs::path target_of(const std::string& path) {
  constexpr int kMostLinks = 40;
  fs::path target = path;
  for (int links = 0; links < kMostLinks; ++links) {
    target = fs::weakly_canonical(fs::absolute(target));
    if (!target.has_filename()) target = target.parent_path();
    if (!fs::is_symlink(target)) break;
    target = target.parent_path() / fs::read_symlink(target);
  }
  return target;
}

}  // namespace

std::string staging_path(const std::string& path) {
  fs::path target = target_of(path);
  return target.replace_filename("." + target.filename().string() + ".part");
}

bool has_content(const std::string& path) {
  return fs::exists(path) && !(fs::is_directory(path) && fs::is_empty(path));
}

std::string surviving_path(const std::string& path) {
  if (path.empty() || has_content(path)) return path;
  const std::string old = staging_path(path) + "/old";
  return has_content(old) ? old : path;
}

Staging::Staging(const std::string& path) : target_(target_of(path)), folder_(staging_path(path)) {
  if ((mkdir(folder_.c_str(), 0777) != 0 && errno != EEXIST) ||
      (fs::exists(target_) && access(target_.c_str(), W_OK) != 0))
    fail_system("cannot be written in " + in_quotes(fs::path(target_).parent_path().string()));
  lock_ = Descriptor(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (lock_.number() < 0) fail_system("cannot be written through " + in_quotes(folder_));
  if (flock(lock_.number(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    fail_io("is being written by another save; wait for that one");
  clear();
}

Staging::~Staging() {
  try {
    clear();
    rmdir(folder_.c_str());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next save tries again.
  }
}

void Staging::clear() const {
  const std::string old = folder_ + "/old";
  if (!has_content(target_) && has_content(old)) fs::rename(old, target_);
  fs::remove_all(old);
  fs::remove_all(joined_key(folder_, kStagedKey));
}

void Staging::publish() const {
  const std::string staged = joined_key(folder_, kStagedKey);
  struct stat old = {};
  const bool replaces = stat(target_.c_str(), &old) == 0;
  if (replaces) chmod(staged.c_str(), old.st_mode & 07777);
  if (!replaces || !S_ISDIR(old.st_mode)) {
    fs::rename(staged, target_);
  } else if (renameat2(AT_FDCWD, staged.c_str(), AT_FDCWD, target_.c_str(), RENAME_EXCHANGE) != 0) {
    fs::rename(target_, folder_ + "/old");
    lock_.sync();
    fs::rename(staged, target_);
  }
  const Descriptor parent(
      open(fs::path(target_).parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (fsync(parent.number()) != 0 && errno != EINVAL)
    fail_system("has been written, but its folder cannot be synced");
}

}  // namespace shardtensor::internal
