#include "shardtensor/io/data/row_major_copy.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <mutex>

#include "shardtensor/base/strided/copy.h"
#include "shardtensor/io/errors.h"

namespace shardtensor::internal {
namespace {

// Maps a temporary file, whose pages the system can drop when memory is short.
std::shared_ptr<void> map_temporary_file(int64_t bytes) {
  const FileDescriptor file = open_temporary_file();
  // The space is claimed now, since a write to a mapping cannot report a full disk.
  if (file.number() >= 0) errno = posix_fallocate(file.number(), 0, bytes);
  void* data = errno == 0
                   ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.number(), 0)
                   : MAP_FAILED;
  if (data == MAP_FAILED)
    fail_system(
        "is in Fortran order, and needs a temporary file to be read by sample; set TMPDIR to a "
        "folder with room, or write it with numpy.ascontiguousarray. That file cannot be used");
  return {data, [bytes](void* mapping) { munmap(mapping, bytes); }};
}

class RowMajorCopy final : public StoreNode {
 public:
  explicit RowMajorCopy(Field array) : array_(std::move(array)) { entry_ = array_->entry(); }

  void read(const Box& box, const Region& to) const override {
    if (!box.empty()) copy(to, elements().subregion(box));
  }

 private:
  Region region_in(const std::shared_ptr<void>& mapping) const {
    return compact_region(mapping.get(), entry_.dtype, entry_.shape);
  }

  Region elements() const {
    const std::lock_guard lock(mutex_);
    if (mapping_ == nullptr) {
      std::shared_ptr<void> mapping =
          map_temporary_file(entry_.shape.numel() * item_size(entry_.dtype));
      array_->read(whole(entry_.shape), region_in(mapping));
      array_->verify();
      mapping_ = std::move(mapping);
    }
    return region_in(mapping_);
  }

  Field array_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<void> mapping_;
};

}  // namespace

Field with_row_major_copy(const Field& array) { return std::make_shared<RowMajorCopy>(array); }

}  // namespace shardtensor::internal
