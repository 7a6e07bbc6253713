#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_NPZ

#include "shardtensor/io/formats/zip_archive.h"

#include <zip.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/inflated_bytes.h"
#include "shardtensor/io/formats/recognition.h"

namespace shardtensor::internal {

// libzip allows one thread at a time in an archive.
struct ZipHandle {
  std::unique_ptr<zip_t, void (*)(zip_t*)> zip = {nullptr, zip_discard};
  std::mutex mutex;
};

namespace {

[[noreturn]] void fail_unzipping(const char* reason) {
  fail_io("cannot be unpacked (%s); write or copy it again", reason);
}

// A file of an archive, as libzip unpacks it, or if `is_raw` as it lies in the archive. libzip
// unpacks only forwards, so reading an earlier offset starts the file again.
class ZipMember final : public ByteSource {
 public:
  ZipMember(std::shared_ptr<ZipHandle> archive, const zip_stat_t& status, bool is_raw)
      : archive_(std::move(archive)), status_(status), is_raw_(is_raw) {}
  ZipMember(const ZipMember&) = delete;
  ZipMember& operator=(const ZipMember&) = delete;
  ~ZipMember() override {
    const std::lock_guard lock(archive_->mutex);
    file_.reset();
  }

  int64_t size() const override {
    return static_cast<int64_t>(is_raw_ ? status_.comp_size : status_.size);
  }

  void read(int64_t offset, std::span<std::byte> into) const override {
    const std::lock_guard own_lock(mutex_);
    const std::lock_guard lock(archive_->mutex);
    if (file_ == nullptr || offset < position_) {
      file_.reset(
          zip_fopen_index(archive_->zip.get(), status_.index, is_raw_ ? ZIP_FL_COMPRESSED : 0));
      position_ = 0;
      has_skipped_ = false;
      if (file_ == nullptr) fail_unzipping(zip_strerror(archive_->zip.get()));
    }
    if (offset > position_ && can_seek() && zip_fseek(file_.get(), offset, SEEK_SET) == 0) {
      position_ = offset;
      has_skipped_ = true;
    }
    std::array<std::byte, 1 << 15> skipped;
    while (position_ < offset)
      take(std::span(skipped).first(std::min<size_t>(skipped.size(), offset - position_)));
    take(into);
    // Reading past the end makes libzip compare the checksum, if it has seen every byte.
    if (position_ == size() && zip_fread(file_.get(), skipped.data(), 1) != 0) fail_reading();
  }

  bool has_overall_checksum() const override { return true; }

  uint32_t checksum_term(int part, int parts) const override {
    // The last rank of a sharded read has unpacked the most already.
    if (!can_seek() || parts == 1) {
      if (part == parts - 1) read_through();
      return 0;
    }
    const Box share = part_of(whole({size()}), 0, parts, part);
    const int64_t end = share.offset[0] + share.shape[0];
    // A CRC is linear, so the whole member's is the exclusive or of its shares' CRCs, each shifted
    // to its offset.
    const uLong term = crc32_combine(crc_of(share.offset[0], end), 0, size() - end);
    return static_cast<uint32_t>(term) ^ (part == 0 ? status_.crc : 0);
  }

 private:
  bool can_seek() const { return is_raw_ || status_.comp_method == ZIP_CM_STORE; }

  // Reads to the end, so that libzip compares the checksum. It continues an earlier read if that
  // one skipped nothing, and keeps other threads from skipping meanwhile.
  void read_through() const {
    const std::lock_guard own_lock(mutex_);
    crc_of(has_skipped_ ? 0 : position_, size());
  }

  uLong crc_of(int64_t start, int64_t end) const {
    std::vector<std::byte> block(std::min<int64_t>(end - start, 1 << 20));
    uLong crc = 0;
    for (; start < end; start += std::ssize(block)) {
      block.resize(std::min<size_t>(block.size(), end - start));
      read(start, block);
      crc = crc32_z(crc, reinterpret_cast<const Bytef*>(block.data()), block.size());
    }
    return crc;
  }

  // The file is closed, so that a later read meets the same error.
  [[noreturn]] void fail_reading() const {
    const std::string reason = zip_file_strerror(file_.get());
    file_.reset();
    position_ = 0;
    fail_unzipping(reason.c_str());
  }

  void take(std::span<std::byte> into) const {
    if (!into.empty() && zip_fread(file_.get(), into.data(), into.size()) != std::ssize(into))
      fail_reading();
    position_ += std::ssize(into);
  }

  std::shared_ptr<ZipHandle> archive_;
  zip_stat_t status_;
  bool is_raw_;
  mutable std::recursive_mutex mutex_;
  mutable std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file_ = {nullptr, zip_fclose};
  mutable int64_t position_ = 0;
  mutable bool has_skipped_ = false;
};

}  // namespace

ZipArchive::ZipArchive(const std::string& path) : handle_(std::make_shared<ZipHandle>()) {
  int code = 0;
  handle_->zip.reset(zip_open(path.c_str(), ZIP_RDONLY, &code));
  if (handle_->zip == nullptr) {
    zip_error_t error;
    zip_error_init_with_code(&error, code);
    const std::string reason = zip_error_strerror(&error);
    zip_error_fini(&error);
    fail_io("is a truncated or damaged archive (%s); write or copy it again", reason);
  }
  const int64_t count = zip_get_num_entries(handle_->zip.get(), 0);
  for (int64_t index = 0; index < count; ++index) {
    const char* found = zip_get_name(handle_->zip.get(), index, 0);
    const std::string name = found != nullptr ? found : "";
    // macOS puts the files' extended attributes in a folder of this name.
    if (!name.empty() && !name.ends_with('/') && !name.starts_with("__MACOSX/"))
      files_[name] = index;
  }
}

std::unique_ptr<ByteSource> ZipArchive::open(uint64_t index) const {
  constexpr zip_uint64_t kMaxDeflateRatio = 1032;
  zip_stat_t status = {};
  {
    const std::lock_guard lock(handle_->mutex);
    if (zip_stat_index(handle_->zip.get(), index, 0, &status) != 0)
      fail_unzipping(zip_strerror(handle_->zip.get()));
  }
  if (std::max(status.size, status.comp_size) > INT64_MAX ||
      (status.comp_method <= ZIP_CM_DEFLATE && status.size / kMaxDeflateRatio > status.comp_size))
    fail_io("claims %d bytes from %d in the archive; write it again", status.size,
            status.comp_size);
  const bool is_deflated = status.comp_method == ZIP_CM_DEFLATE;
  auto member = std::make_unique<ZipMember>(handle_, status, /*is_raw=*/is_deflated);
  if (!is_deflated) return member;
  return inflated_bytes(std::move(member), static_cast<int64_t>(status.size), status.crc);
}

std::unique_ptr<StoreNode> open_zip(const std::string& path) {
  const auto archive = std::make_shared<const ZipArchive>(path);
  if (std::unique_ptr<StoreNode> stored = open_zipped_zarr(archive)) return stored;
  if (std::unique_ptr<StoreNode> stored = open_npz(archive)) return stored;
  std::vector<std::string> names;
  for (const auto& [name, index] : archive->files()) names.push_back(name);
  fail_foreign_archive(names);
}

}  // namespace shardtensor::internal

#endif
