// This file reads zip archives of .npy files.

#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_NPZ

#include <zip.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {
namespace {

// libzip allows one thread at a time in an archive.
struct Archive {
  std::unique_ptr<zip_t, void (*)(zip_t*)> zip = {nullptr, zip_discard};
  std::mutex mutex;
};

// A deflated member can only be read forwards, so reading an earlier offset starts it again.
class ZipMember final : public ByteSource {
 public:
  ZipMember(std::shared_ptr<Archive> archive, zip_uint64_t index) : archive_(std::move(archive)) {
    constexpr zip_uint64_t kMaxDeflateRatio = 1032;
    const std::lock_guard lock(archive_->mutex);
    if (zip_stat_index(archive_->zip.get(), index, 0, &status_) != 0)
      fail_zip(zip_strerror(archive_->zip.get()));
    if (size() < 0 || (status_.comp_method <= ZIP_CM_DEFLATE &&
                       status_.size / kMaxDeflateRatio > status_.comp_size))
      fail_io("claims %d bytes from %d in the archive; write it again", status_.size,
              status_.comp_size);
  }
  ZipMember(const ZipMember&) = delete;
  ZipMember& operator=(const ZipMember&) = delete;
  ~ZipMember() override {
    const std::lock_guard lock(archive_->mutex);
    file_.reset();
  }

  int64_t size() const override { return static_cast<int64_t>(status_.size); }

  void read(int64_t offset, std::span<std::byte> into) const override {
    const std::lock_guard lock(archive_->mutex);
    if (file_ == nullptr || offset < position_) {
      file_.reset(zip_fopen_index(archive_->zip.get(), status_.index, 0));
      if (file_ == nullptr) fail_zip(zip_strerror(archive_->zip.get()));
      position_ = 0;
      has_skipped_ = false;
    }
    if (offset > position_ && status_.comp_method == ZIP_CM_STORE &&
        zip_fseek(file_.get(), offset, SEEK_SET) == 0) {
      position_ = offset;
      has_skipped_ = true;
    }
    std::array<std::byte, 1 << 15> skipped;
    while (position_ < offset)
      take(std::span(skipped).first(std::min<size_t>(skipped.size(), offset - position_)));
    take(into);
    // Reading past the end makes libzip compare the checksum, if it has seen every byte.
    if (position_ == size() && zip_fread(file_.get(), skipped.data(), 1) != 0)
      fail_zip(zip_file_strerror(file_.get()));
  }

  bool has_overall_checksum() const override { return true; }

  uint32_t checksum_term(int part, int parts) const override {
    // The last rank of a sharded read has inflated the most already.
    if (status_.comp_method != ZIP_CM_STORE || parts == 1) {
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
  // Reads to the end, so that libzip compares the checksum. It continues an earlier read if that
  // one skipped nothing.
  void read_through() const {
    std::unique_lock lock(archive_->mutex);
    const int64_t start = has_skipped_ ? 0 : position_;
    lock.unlock();
    crc_of(start, size());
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

  [[noreturn]] static void fail_zip(const char* reason) {
    fail_io("cannot be unpacked (%s); write or copy it again", reason);
  }

  void take(std::span<std::byte> into) const {
    if (zip_fread(file_.get(), into.data(), into.size()) != std::ssize(into))
      fail_zip(zip_file_strerror(file_.get()));
    position_ += std::ssize(into);
  }

  std::shared_ptr<Archive> archive_;
  zip_stat_t status_ = {};
  mutable std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file_ = {nullptr, zip_fclose};
  mutable int64_t position_ = 0;
  mutable bool has_skipped_ = false;
};

// Slashes in the arrays' names make groups.
class NpzGroup final : public StoreNode {
 public:
  using Indices = std::map<std::string, zip_uint64_t>;

  NpzGroup(std::shared_ptr<Archive> archive, Indices indices)
      : archive_(std::move(archive)), indices_(std::move(indices)) {
    entry_.format = "NumPy archive";
  }

  std::vector<std::string> members() const override {
    std::vector<std::string> names;
    for (const auto& [name, index] : indices_) names.push_back(name.substr(0, name.find('/')));
    std::ranges::sort(names);
    names.erase(std::unique(names.begin(), names.end()), names.end());
    return names;
  }

  std::unique_ptr<StoreNode> open(const std::string& name) const override {
    if (indices_.contains(name))
      return open_npy(std::make_unique<ZipMember>(archive_, indices_.at(name)));
    Indices below;
    for (auto next = indices_.lower_bound(name + "/");
         next != indices_.end() && next->first.starts_with(name + "/"); ++next)
      below[next->first.substr(name.size() + 1)] = next->second;
    return below.empty() ? nullptr : std::make_unique<NpzGroup>(archive_, std::move(below));
  }

 private:
  std::shared_ptr<Archive> archive_;
  Indices indices_;
};

}  // namespace

std::unique_ptr<StoreNode> open_npz(const std::string& path) {
  const auto archive = std::make_shared<Archive>();
  int code = 0;
  archive->zip.reset(zip_open(path.c_str(), ZIP_RDONLY, &code));
  if (archive->zip == nullptr) {
    zip_error_t error;
    zip_error_init_with_code(&error, code);
    const std::string reason = zip_error_strerror(&error);
    zip_error_fini(&error);
    fail_io("is a truncated or damaged archive (%s); write or copy it again", reason);
  }
  NpzGroup::Indices indices;
  const int64_t count = zip_get_num_entries(archive->zip.get(), 0);
  for (int64_t index = 0; index < count; ++index) {
    const char* found = zip_get_name(archive->zip.get(), index, 0);
    const std::string name = found != nullptr ? found : "";
    if (name.ends_with(".npy")) indices[name.substr(0, name.size() - 4)] = index;
  }
  for (const auto& [name, index] : indices) {
    const auto below = indices.lower_bound(name + "/");
    if (below != indices.end() && below->first.starts_with(name + "/"))
      fail_io("has %s as both an array and a group; rename one", in_quotes(name));
  }
  if (indices.empty() && count > 0) fail_io("is an archive with no .npy in it; unpack it");
  return std::make_unique<NpzGroup>(archive, std::move(indices));
}

}  // namespace shardtensor::internal

#endif
