#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

namespace shardtensor::internal {

struct Unmap {
  void operator()(std::byte* data) const;
  int64_t bytes = 0;
};

using Mapping = std::unique_ptr<std::byte, Unmap>;

/// A shared file is memory that one user's processes on a host can all map. No folder lists it, so
/// it disappears with the last of them, however they end. If the system refuses, it is not open.
class SharedFile {
 public:
  /// A name lets another process open the file, for as long as the file's creator has it open.
  struct Name {
    int32_t process = 0;
    int32_t descriptor = -1;
    uint64_t device = 0;
    uint64_t inode = 0;
  };

  /// Returns the size of the largest file that this process may create.
  static int64_t size_limit();

  SharedFile() = default;
  /// Creates a file of zeros, which take no memory until they are touched.
  explicit SharedFile(int64_t bytes);
  explicit SharedFile(const Name& name);
  SharedFile(SharedFile&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  SharedFile& operator=(SharedFile&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~SharedFile();

  bool is_open() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  Name name() const;

  /// Maps `bytes` from the page-aligned `offset`, and keeps them out of core dumps. Returns null if
  /// the system refuses.
  Mapping map(int64_t offset, int64_t bytes, bool is_writable) const;

 private:
  int descriptor_ = -1;
};

inline constexpr int64_t kHugePage = int64_t{2} << 20;

/// Reserves addresses that start on a huge page, with no memory behind them. Returns null if the
/// system refuses.
Mapping reserve_addresses(int64_t bytes);

}  // namespace shardtensor::internal
