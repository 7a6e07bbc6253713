#include <algorithm>
#include <utility>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/store.h"
#include "shardtensor/tensor/npy_header.h"

namespace shardtensor::internal {
namespace {

class NpyArray final : public StoreNode {
 public:
  explicit NpyArray(std::unique_ptr<ByteSource> bytes) : bytes_(std::move(bytes)) {
    header_ = read_npy_header([&](char* data, int64_t count) {
      count = std::min(count, bytes_->size() - start_);
      bytes_->read(std::exchange(start_, start_ + count),
                   std::as_writable_bytes(std::span(data, count)));
      return count;
    });
    const int64_t needed = header_.shape.numel() * item_size(header_.dtype);
    if (bytes_->size() - start_ < needed)
      fail_truncated(to_string(header_.dtype) + " " + to_string(header_.shape), needed,
                     bytes_->size() - start_);
    entry_ = {.name = "",
              .is_array = true,
              .format = "NumPy",
              .shape = header_.shape,
              .dtype = header_.dtype};
    if (header_.is_column_major) entry_.format += ", Fortran order";
    if (header_.is_byte_swapped) entry_.format += ", bytes swapped";
  }

  void read(const Box& box, const Region& to) const override {
    const ByteRange data(*bytes_, start_, bytes_->size() - start_);
    std::vector<int> order = reversed_order(box.shape.size());
    if (!header_.is_column_major) std::ranges::reverse(order);
    read_dense(data, permuted(header_.shape, order), header_.is_byte_swapped, permuted(box, order),
               permuted(to, order));
  }

  bool has_overall_checksum() const override { return bytes_->has_overall_checksum(); }
  uint32_t checksum_term(int part, int parts) const override {
    return bytes_->checksum_term(part, parts);
  }

 private:
  std::unique_ptr<ByteSource> bytes_;
  int64_t start_ = 0;
  NpyHeader header_;
};

}  // namespace

std::unique_ptr<StoreNode> open_npy(std::unique_ptr<ByteSource> bytes) {
  return std::make_unique<NpyArray>(std::move(bytes));
}

}  // namespace shardtensor::internal
