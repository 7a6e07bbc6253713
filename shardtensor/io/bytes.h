#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

/// A sequence of bytes that can be read at any offset, such as a file or a member of an archive.
class ByteSource {
 public:
  virtual ~ByteSource() = default;

  virtual int64_t size() const = 0;
  /// Fills `into` with the bytes from `offset` on. That range has to lie within `size()`.
  virtual void read(int64_t offset, std::span<std::byte> into) const = 0;
  /// These two mean the same as the functions of `StoreNode` with the same names.
  virtual bool has_overall_checksum() const { return false; }
  virtual uint32_t checksum_term(int /*part*/, int /*parts*/) const { return 0; }
};

class MemoryBytes final : public ByteSource {
 public:
  explicit MemoryBytes(std::span<const std::byte> bytes) : bytes_(bytes) {}

  int64_t size() const override { return std::ssize(bytes_); }
  void read(int64_t offset, std::span<std::byte> into) const override;

 private:
  std::span<const std::byte> bytes_;
};

/// A contiguous part of another source, which has to outlive it.
class ByteRange final : public ByteSource {
 public:
  ByteRange(const ByteSource& whole, int64_t offset, int64_t size)
      : whole_(whole), offset_(offset), size_(size) {}

  int64_t size() const override { return size_; }
  void read(int64_t offset, std::span<std::byte> into) const override {
    whole_.read(offset_ + offset, into);
  }

 private:
  const ByteSource& whole_;
  int64_t offset_;
  int64_t size_;
};

/// Reads `box` of a row-major array of `shape` into `to`, at rising offsets. Gaps of up to a page
/// are read too, which saves calls.
void read_dense(const ByteSource& bytes, const Shape& shape, bool is_byte_swapped, const Box& box,
                const Region& to);

/// Reorders dimensions, so that dimension i of the result is dimension `order[i]` of the input.
Shape permuted(const Shape& shape, const std::vector<int>& order);
Box permuted(const Box& box, const std::vector<int>& order);
Region permuted(Region region, const std::vector<int>& order);
std::vector<int> reversed_order(int ndim);

}  // namespace shardtensor::internal
