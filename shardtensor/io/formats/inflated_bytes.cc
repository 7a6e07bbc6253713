#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_NPZ

#include "shardtensor/io/formats/inflated_bytes.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <new>
#include <optional>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/folder.h"
#include "shardtensor/io/formats/codecs.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {
namespace {

// A deflate block may refer to this many bytes of the output before it.
using DeflateWindow = std::array<std::byte, 32 << 10>;

// A list of windows, of which all but the first 8 MiB are in a temporary file.
class DeflateWindows {
 public:
  void push_back(const DeflateWindow& window) {
    if (count_ < kMaxInMemory) {
      in_memory_.push_back(std::make_unique<DeflateWindow>(window));
    } else {
      if (file_.number() < 0) file_ = open_temporary_file();
      if (file_.number() < 0 || !file_.write(offset_of(count_), window)) fail_file();
    }
    ++count_;
  }

  DeflateWindow at(int64_t index) const {
    if (index < kMaxInMemory) return *in_memory_[index];
    DeflateWindow window;
    if (file_.read(offset_of(index), window) != std::ssize(window)) fail_file();
    return window;
  }

 private:
  static constexpr int64_t kMaxInMemory = 256;

  static int64_t offset_of(int64_t index) {
    return (index - kMaxInMemory) * int64_t{sizeof(DeflateWindow)};
  }

  [[noreturn]] static void fail_file() {
    fail_system(
        "is compressed, and needs a temporary file to be read out of order; set TMPDIR to a folder "
        "with room, or write it with numpy.savez. That file cannot be used");
  }

  int64_t count_ = 0;
  std::vector<std::unique_ptr<DeflateWindow>> in_memory_;
  FileDescriptor file_;
};

// Inflates any part of one stream, for one thread at a time.
class SeekingInflater {
 public:
  SeekingInflater(std::unique_ptr<ByteSource> deflated, int64_t size, uint32_t crc)
      : deflated_(std::move(deflated)), size_(size), expected_crc_(crc) {
    if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  SeekingInflater(const SeekingInflater&) = delete;
  SeekingInflater& operator=(const SeekingInflater&) = delete;
  ~SeekingInflater() { inflateEnd(&stream_); }

  void read(int64_t offset, std::span<std::byte> into) {
    try {
      seek(offset);
      inflate_into(into);
    } catch (...) {
      // The stream's state is unknown, so the next read has to start again.
      position_ = INT64_MAX;
      throw;
    }
    if (checked_ == size_ && crc_ != expected_crc_) fail_overall_checksum();
  }

  // Inflates whatever the checksum has not yet seen, and compares it.
  void verify() { read(checked_ < size_ ? size_ : std::min(position_, size_), {}); }

 private:
  static constexpr int64_t kAccessPointSpacing = 256 << 10;

  // An access point is the start of a deflate block, which lies `bits` bits before the byte at
  // `input`.
  struct AccessPoint {
    int64_t output;
    int64_t input;
    int bits;
  };

  void seek(int64_t offset) {
    const auto after = std::ranges::upper_bound(points_, offset, {}, &AccessPoint::output);
    const int64_t index = after - points_.begin() - 1;
    keeps_points_ |= offset < position_;
    if (offset < position_ || (index >= 0 && points_[index].output > position_)) restart_at(index);
    std::array<std::byte, 32 << 10> skipped;
    while (position_ < offset)
      inflate_into(std::span(skipped).first(std::min<size_t>(skipped.size(), offset - position_)));
  }

  // The index -1 stands for the start of the stream.
  void restart_at(int64_t index) {
    const AccessPoint point = index < 0 ? AccessPoint{} : points_[index];
    inflateReset(&stream_);
    stream_.avail_in = 0;
    position_ = point.output;
    fetched_ = point.input - (point.bits > 0 ? 1 : 0);
    if (point.bits > 0) {
      fetch();
      inflatePrime(&stream_, point.bits, *stream_.next_in++ >> (8 - point.bits));
      --stream_.avail_in;
    }
    if (index < 0) return;
    const DeflateWindow window = windows_.at(index);
    if (inflateSetDictionary(&stream_, reinterpret_cast<const Bytef*>(window.data()),
                             sizeof window) != Z_OK)
      throw std::bad_alloc();
  }

  void fetch() {
    const int64_t count = std::min<int64_t>(std::ssize(input_), deflated_->size() - fetched_);
    deflated_->read(fetched_, std::span(input_).first(count));
    fetched_ += count;
    stream_.next_in = reinterpret_cast<Bytef*>(input_.data());
    stream_.avail_in = static_cast<uInt>(count);
  }

  void inflate_into(std::span<std::byte> into) {
    while (!into.empty()) {
      if (stream_.avail_in == 0) fetch();
      const size_t room = std::min<size_t>(into.size(), 1 << 30);
      stream_.next_out = reinterpret_cast<Bytef*>(into.data());
      stream_.avail_out = static_cast<uInt>(room);
      const int status = inflate(&stream_, Z_BLOCK);
      const size_t count = room - stream_.avail_out;
      if (status != Z_OK && (status != Z_STREAM_END || count < into.size()))
        fail_codec("deflate", stream_.msg != nullptr ? stream_.msg : "it ends too soon");
      position_ += static_cast<int64_t>(count);
      if (position_ > checked_) {
        const auto unseen = into.first(count).last(position_ - checked_);
        crc_ = crc32_z(crc_, reinterpret_cast<const Bytef*>(unseen.data()), unseen.size());
        checked_ = position_;
      }
      into = into.subspan(count);
      if (keeps_points_) add_point_if_due();
    }
  }

  void add_point_if_due() {
    // zlib reports these in `data_type`, with the number of bits of input that it has not used.
    constexpr int kAtEndOfBlock = 128;
    constexpr int kInLastBlock = 64;
    if ((stream_.data_type & (kAtEndOfBlock | kInLastBlock)) != kAtEndOfBlock ||
        position_ - (points_.empty() ? 0 : points_.back().output) < kAccessPointSpacing)
      return;
    DeflateWindow window;
    inflateGetDictionary(&stream_, reinterpret_cast<Bytef*>(window.data()), nullptr);
    windows_.push_back(window);
    points_.push_back({position_, fetched_ - stream_.avail_in, stream_.data_type & 7});
  }

  std::unique_ptr<ByteSource> deflated_;
  int64_t size_;
  uint32_t expected_crc_;
  z_stream stream_ = {};
  std::array<std::byte, 32 << 10> input_;
  // These count the bytes of input that have been read, and of output that have been made.
  int64_t fetched_ = 0;
  int64_t position_ = 0;
  // The checksum covers the output before `checked_`, which no access point lies beyond.
  uLong crc_ = 0;
  int64_t checked_ = 0;
  bool keeps_points_ = false;
  std::vector<AccessPoint> points_;
  DeflateWindows windows_;
};

class InflatedBytes final : public ByteSource {
 public:
  InflatedBytes(std::unique_ptr<ByteSource> deflated, int64_t size, uint32_t crc)
      : size_(size), inflater_(std::move(deflated), size, crc) {}

  int64_t size() const override { return size_; }

  void read(int64_t offset, std::span<std::byte> into) const override {
    const std::lock_guard lock(mutex_);
    inflater_.read(offset, into);
  }

  bool has_overall_checksum() const override { return true; }

  uint32_t checksum_term(int part, int parts) const override {
    const std::lock_guard lock(mutex_);
    // The last rank of a sharded read has inflated the most already.
    if (part == parts - 1) inflater_.verify();
    return 0;
  }

 private:
  int64_t size_;
  mutable std::mutex mutex_;
  mutable SeekingInflater inflater_;
};

}  // namespace

std::unique_ptr<ByteSource> inflated_bytes(std::unique_ptr<ByteSource> deflated, int64_t size,
                                           uint32_t crc) {
  return std::make_unique<InflatedBytes>(std::move(deflated), size, crc);
}

}  // namespace shardtensor::internal

#endif
