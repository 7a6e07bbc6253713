#include "shardtensor/io/formats/decoded_store.h"

#include <algorithm>
#include <cmath>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/io/formats/cf_encoding.h"
#include "shardtensor/io/formats/chunks.h"
#include "shardtensor/io/formats/staged_read.h"

namespace shardtensor::internal {
namespace {

class DecodedArray final : public StoreNode {
 public:
  DecodedArray(std::unique_ptr<StoreNode> stored, CfEncoding encoding)
      : stored_(std::move(stored)), encoding_(std::move(encoding)) {
    entry_ = stored_->entry();
    entry_.dtype = encoding_.decoded_dtype;
  }

  void read(const Box& box, const Region& to) const override {
    if (box.empty()) return;
    const StoredEntry& stored = stored_->entry();
    const int64_t item = item_size(stored.dtype);
    // Elements that keep their size are decoded where they lie.
    if (item == item_size(to.dtype)) return read_through(box, to, to);
    // Others pass through a buffer, in blocks of whole chunks, so that none is unpacked twice.
    const ChunkGrid chunks = {
        stored.shape, stored.chunks.empty() ? Shape::filled(box.shape.size(), 1) : stored.chunks};
    const Box indices = chunks.indices_in(box);
    const int64_t chunks_per_block = kMaxStagedReadBytes / item / chunks.chunks.numel();
    const ChunkGrid blocks = {
        indices.shape, contiguous_chunks(indices.shape, 1, std::max<int64_t>(chunks_per_block, 1))};
    const Box block_indices = blocks.indices_in(whole(indices.shape));
    for (int64_t number = 0; number < block_indices.shape.numel(); ++number) {
      Box block = blocks.box_at(unravel_index(block_indices, number));
      for (int dim = 0; dim < block.shape.size(); ++dim) {
        block.offset[dim] = (block.offset[dim] + indices.offset[dim]) * chunks.chunks[dim];
        block.shape[dim] *= chunks.chunks[dim];
      }
      block = intersect(block, box);
      const Buffer staging(block.shape.numel() * item);
      read_through(block, compact_region(staging.data(), stored.dtype, block.shape),
                   to.subregion(relative_to(block, box.offset)));
    }
  }

  bool has_overall_checksum() const override { return stored_->has_overall_checksum(); }
  uint32_t checksum_term(int part, int parts) const override {
    return stored_->checksum_term(part, parts);
  }

 private:
  // Reads the stored elements into `elements`, and decodes them from there into `to`.
  void read_through(const Box& box, Region elements, const Region& to) const {
    constexpr int64_t kBlockBytes = 256 << 10;
    elements.dtype = stored_->entry().dtype;
    stored_->read(box, elements);
    elements.dtype = encoding_.element_dtype;
    // If only the signedness changes, the bits are already right, and converting through float64
    // would lose some.
    if (!is_inexact(to.dtype) && to.dtype != DType::kBool) return;
    const ChunkGrid blocks = {box.shape, contiguous_chunks(box.shape, sizeof(double), kBlockBytes)};
    const Box chunk_indices = blocks.indices_in(whole(box.shape));
    for_each_on_threads(chunk_indices.shape.numel(), kBlockBytes, [&](int64_t number) {
      const Box block = blocks.box_at(unravel_index(chunk_indices, number));
      if (is_complex(to.dtype)) {
        decode<std::complex<double>>(to.subregion(block), elements.subregion(block));
      } else {
        decode<double>(to.subregion(block), elements.subregion(block));
      }
    });
  }

  template <typename Wide>
  void decode(const Region& to, const Region& from) const {
    std::vector<Wide> values(to.shape.numel());
    const Region wide = compact_region(values.data(), dtype_of<Wide>(), to.shape);
    cast(wide, from);
    for (const std::complex<double>& fill : encoding_.fill_values) {
      if constexpr (std::is_same_v<Wide, double>) {
        std::ranges::replace(values, fill.real(), double{NAN});
      } else {
        std::ranges::replace(values, fill, Wide(NAN, NAN));
      }
    }
    if constexpr (std::is_same_v<Wide, double>)
      to.dtype == DType::kFloat32 ? unpack<float>(values) : unpack<double>(values);
    cast(to, wide);
  }

  // Each step rounds to `Real`, as in xarray.
  template <typename Real>
  void unpack(std::vector<double>& values) const {
    if (encoding_.scale_factor) {
      const auto scale = static_cast<Real>(*encoding_.scale_factor);
      for (double& value : values) value = static_cast<Real>(value) * scale;
    }
    if (encoding_.add_offset) {
      const auto offset = static_cast<Real>(*encoding_.add_offset);
      for (double& value : values) value = static_cast<Real>(value) + offset;
    }
  }

  std::unique_ptr<StoreNode> stored_;
  CfEncoding encoding_;
};

class DecodedGroup final : public StoreNode {
 public:
  explicit DecodedGroup(std::unique_ptr<StoreNode> stored) : stored_(std::move(stored)) {
    entry_ = stored_->entry();
  }

  std::vector<std::string> members() const override { return stored_->members(); }
  std::unique_ptr<StoreNode> open(const std::string& name) const override {
    std::unique_ptr<StoreNode> member = stored_->open(name);
    return member != nullptr ? decoded_unless(/*raw=*/false, std::move(member)) : nullptr;
  }
  std::optional<TextArray> read_texts(const std::string& name) const override {
    return stored_->read_texts(name);
  }

 private:
  std::unique_ptr<StoreNode> stored_;
};

}  // namespace

std::unique_ptr<StoreNode> decoded_unless(bool raw, std::unique_ptr<StoreNode> stored) {
  if (raw) return stored;
  if (!stored->entry().is_array) return std::make_unique<DecodedGroup>(std::move(stored));
  CfEncoding encoding = cf_encoding_of(*stored);
  if (encoding.decoded_dtype == stored->entry().dtype && encoding.fill_values.empty() &&
      !encoding.scale_factor && !encoding.add_offset)
    return stored;
  return std::make_unique<DecodedArray>(std::move(stored), std::move(encoding));
}

}  // namespace shardtensor::internal
