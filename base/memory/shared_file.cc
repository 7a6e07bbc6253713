#include "shardtensor/base/memory/shared_file.h"

#include <absl/strings/str_format.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "shardtensor/base/shape.h"

namespace shardtensor::internal {

void Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

int64_t SharedFile::size_limit() {
  rlimit limit = {};
  getrlimit(RLIMIT_FSIZE, &limit);
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, INT64_MAX));
}

SharedFile::SharedFile(int64_t bytes) {
  // A file beyond the size limit would raise a signal.
  if (bytes > size_limit()) return;
  descriptor_ = memfd_create("shardtensor", MFD_CLOEXEC);
  if (is_open() &&
      (fchmod(descriptor_, S_IRUSR | S_IWUSR) != 0 || ftruncate(descriptor_, bytes) != 0))
    close(std::exchange(descriptor_, -1));
}

SharedFile::SharedFile(const Name& name) {
  const std::string path = absl::StrFormat("/proc/%d/fd/%d", name.process, name.descriptor);
  // In another container, the same process id names some other process.
  struct stat status = {};
  if (stat(path.c_str(), &status) == 0 && status.st_dev == name.device &&
      status.st_ino == name.inode)
    descriptor_ = open(path.c_str(), O_RDWR | O_CLOEXEC);
}

SharedFile::~SharedFile() {
  if (is_open()) close(descriptor_);
}

SharedFile::Name SharedFile::name() const {
  struct stat status = {};
  if (fstat(descriptor_, &status) != 0) return {};
  return {getpid(), descriptor_, status.st_dev, status.st_ino};
}

Mapping SharedFile::map(int64_t offset, int64_t bytes, bool is_writable) const {
  if (!is_open()) return nullptr;
  // Only aligned addresses can have the file's huge pages.
  Mapping place = bytes >= kHugePage ? reserve_addresses(bytes) : nullptr;
  void* data = mmap(place.get(), bytes, PROT_READ | (is_writable ? PROT_WRITE : 0),
                    MAP_SHARED | (place != nullptr ? MAP_FIXED : 0), descriptor_, offset);
  if (data == MAP_FAILED) return nullptr;
  madvise(data, bytes, MADV_DONTDUMP);
  return place != nullptr ? std::move(place) : Mapping(static_cast<std::byte*>(data), Unmap{bytes});
}

Mapping reserve_addresses(int64_t bytes) {
  bytes = round_up(bytes, kHugePage);
  void* wide = mmap(nullptr, bytes + kHugePage, PROT_NONE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (wide == MAP_FAILED) return nullptr;
  const int64_t before = -reinterpret_cast<intptr_t>(wide) & (kHugePage - 1);
  std::byte* start = static_cast<std::byte*>(wide) + before;
  if (before > 0) munmap(wide, before);
  munmap(start + bytes, kHugePage - before);
  return {start, Unmap{bytes}};
}

}  // namespace shardtensor::internal
