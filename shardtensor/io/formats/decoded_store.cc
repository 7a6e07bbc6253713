#include "shardtensor/io/formats/decoded_store.h"

#include <algorithm>
#include <cmath>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/io/formats/cf_encoding.h"
#include "shardtensor/io/formats/chunks.h"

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
    constexpr int64_t kBlockBytes = 256 << 10;
    if (box.empty()) return;
    const DType stored = stored_->entry().dtype;
    // Elements that keep their size are decoded where they lie.
    const bool is_in_place = item_size(stored) == item_size(to.dtype);
    const Buffer staging(is_in_place ? 0 : box.shape.numel() * item_size(stored));
    Region elements = is_in_place ? to : compact_region(staging.data(), stored, box.shape);
    elements.dtype = stored;
    stored_->read(box, elements);
    elements.dtype = encoding_.element_dtype;
    // If only the signedness changes, the bits are already right, and converting through float64
    // would lose some.
    if (!is_inexact(to.dtype)) return;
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

  bool has_overall_checksum() const override { return stored_->has_overall_checksum(); }
  uint32_t checksum_term(int part, int parts) const override {
    return stored_->checksum_term(part, parts);
  }

 private:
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
