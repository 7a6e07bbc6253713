#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR

#include <algorithm>

#include "shardtensor/base/optional_parts.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/io/checkpoint/manifest.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/chunks.h"
#include "shardtensor/io/formats/zarr_metadata.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {
namespace {

bool uses_blosc(const ChunkCoding& coding) {
  return std::ranges::count(coding.byte_codecs, ByteCodec::kBlosc) > 0 ||
         (coding.inner != nullptr && uses_blosc(*coding.inner));
}

class ZarrNode final : public StoreNode {
 public:
  ZarrNode(std::shared_ptr<const Folder> folder, std::string key, ZarrMetadata metadata,
           bool needs_all_chunks)
      : folder_(std::move(folder)),
        key_(std::move(key)),
        metadata_(std::move(metadata)),
        needs_all_chunks_(needs_all_chunks) {
    if (uses_blosc(metadata_.coding)) require_part("uses Blosc", OptionalPart::kBlosc);
    entry_ = metadata_.entry;
    needs_all_chunks_ |= metadata_.is_ours || is_manifest(entry_.attributes);
  }

  void read(const Box& box, const Region& to) const override {
    const ChunkGrid grid = {entry_.shape, entry_.chunks};
    const Box chunk_indices = grid.indices_in(box);
    if (chunk_indices.shape.numel() > kMaxChunksPerRead)
      fail_io("has %d chunks for one rank, over the limit of %d; write larger ones",
              chunk_indices.shape.numel(), kMaxChunksPerRead);
    for_each_on_threads(chunk_indices.shape.numel(), metadata_.coding.working_bytes(),
                        [&](int64_t number) {
                          const Shape chunk_index = unravel_index(chunk_indices, number);
                          const Box chunk = grid.box_at(chunk_index);
                          const Box part = intersect(chunk, box);
                          read_chunk(metadata_.key_of(chunk_index), relative_to(part, chunk.offset),
                                     to.subregion(relative_to(part, box.offset)));
                        });
    check_not_replaced();
  }

  std::vector<std::string> members() const override {
    if (entry_.is_array) return {};
    std::vector<std::string> names = folder_->names_in(key_);
    std::erase_if(names, [&](const std::string& name) {
      const auto has = [&](const char* file) {
        return folder_->open(joined_key(joined_key(key_, name), file)) != nullptr;
      };
      return !folder_->has_folder(joined_key(key_, name)) ||
             (!has("zarr.json") && !has(".zarray") && !has(".zgroup"));
    });
    return names;
  }

  std::unique_ptr<StoreNode> open(const std::string& name) const override {
    const std::string key = joined_key(key_, name);
    return entry_.is_array || !folder_->has_folder(key)
               ? nullptr
               : open_zarr(folder_, key, needs_all_chunks_);
  }

 private:
  // If a save has replaced the array, its chunks seem to be absent, and would read as the fill
  // value.
  void check_not_replaced() const {
    if (folder_->identity_of(key_) != identity_)
      fail_io("was replaced while it was read; read it again");
  }

  void read_chunk(const std::string& name, const Box& part, const Region& to) const {
    const ChunkCoding& coding = metadata_.coding;
    if (to.dtype != coding.fill.dtype()) {
      const Tensor wide = Tensor::empty(part.shape, coding.fill.dtype());
      read_chunk(name, part, wide.region());
      return cast(to, wide.region());
    }
    const std::unique_ptr<ByteSource> file = folder_->open(joined_key(key_, name));
    if (file == nullptr && needs_all_chunks_) {
      check_not_replaced();
      fail_io("is missing the chunk %s, which was saved with it; restore it", name);
    }
    if (file == nullptr) return fill(to, coding.fill);
    with_error_subject("has a chunk " + name + " that", [&] { coding.read(*file, part, to); });
  }

  std::shared_ptr<const Folder> folder_;
  std::string key_;
  ZarrMetadata metadata_;
  bool needs_all_chunks_;
  uint64_t identity_ = folder_->identity_of(key_);
};

}  // namespace

std::unique_ptr<StoreNode> open_zarr(const std::shared_ptr<const Folder>& folder,
                                     const std::string& key, bool needs_all_chunks) {
  const auto text = [&](const char* name) { return folder->text(joined_key(key, name)); };
  if (const std::optional<std::string> current = text("zarr.json"))
    return std::make_unique<ZarrNode>(folder, key, parse_zarr3(*current), needs_all_chunks);
  const std::optional<std::string> array = text(".zarray");
  if (!array && !text(".zgroup")) return nullptr;
  return std::make_unique<ZarrNode>(folder, key, parse_zarr2(array, text(".zattrs").value_or("{}")),
                                    needs_all_chunks);
}

}  // namespace shardtensor::internal

#endif
