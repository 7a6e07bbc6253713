#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR

#include <algorithm>
#include <mutex>
#include <set>

#include "shardtensor/base/optional_parts.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/io/checkpoint/packed_tensors.h"
#include "shardtensor/io/consolidated_group.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/chunks.h"
#include "shardtensor/io/formats/zarr_consolidated.h"
#include "shardtensor/io/formats/zarr_metadata.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kZarrNodeFiles[] = {"zarr.json", ".zarray", ".zgroup"};

void require_zarr_compressors(const ChunkCoding& coding) {
  for (const ZarrCodec& codec : coding.codecs) {
    if (codec.kind != ZarrCodec::Kind::kCompressor) continue;
    if (codec.compressor == ByteCodec::kBlosc) require_part("uses Blosc", OptionalPart::kBlosc);
    if (codec.compressor == ByteCodec::kBz2) require_part("uses BZ2", OptionalPart::kBz2);
    if (codec.compressor == ByteCodec::kLz4) require_part("uses LZ4", OptionalPart::kLz4);
  }
  if (coding.inner != nullptr) require_zarr_compressors(*coding.inner);
}

// Returns the number of committed steps if `text` is the zarr.json of a series, and otherwise the
// largest number.
int64_t committed_steps_in(const std::string& text) {
  const std::optional<ConsolidatedGroup> group = parse_consolidated(text);
  if (!group || group->written_by != kWrittenBySeries || !group->members.contains(kSeriesTime))
    return INT64_MAX;
  const Shape shape = parse_zarr3(group->members.at(kSeriesTime)).entry.shape;
  return shape.empty() ? INT64_MAX : shape[0];
}

// Finds the metadata of the arrays and groups below one root. Their own files count first, since
// consolidated metadata are copies that may be out of date.
class ZarrHierarchy {
 public:
  ZarrHierarchy(std::shared_ptr<const FileTree> files, std::string root)
      : files_(std::move(files)), root_(std::move(root)) {}

  const FileTree& files() const { return *files_; }

  std::optional<ZarrMetadata> metadata_at(const std::string& key) const {
    for (const auto find : {&ZarrHierarchy::own_text, &ZarrHierarchy::consolidated_text}) {
      const auto text = [&](const char* name) { return (this->*find)(joined_key(key, name)); };
      if (const std::optional<std::string> current = text("zarr.json"))
        return without_uncommitted_step(key, parse_zarr3(*current));
      const std::optional<std::string> array = text(".zarray");
      if (!array && !text(".zgroup")) continue;
      std::optional<std::string> attributes = own_text(joined_key(key, ".zattrs"));
      if (!attributes) attributes = consolidated_text(joined_key(key, ".zattrs"));
      return parse_zarr2(array, attributes.value_or("{}"));
    }
    return std::nullopt;
  }

  std::optional<ZarrMetadata> metadata_of_member(const std::string& key) const {
    if (files_->has_folder(key)) return metadata_at(key);
    // Reading it would give nothing but fill values.
    if (is_consolidated(key))
      fail_io(
          "is in the consolidated metadata, but its folder is missing; restore it, or run "
          "zarr.consolidate_metadata again");
    return std::nullopt;
  }

  std::vector<std::string> members_of(const std::string& key) const {
    std::set<std::string> names;
    for (const std::string& name : files_->names_in(key)) {
      const std::string member = joined_key(key, name);
      const auto has = [&](const char* file) {
        return files_->open(joined_key(member, file)) != nullptr;
      };
      if (files_->has_folder(member) && std::ranges::any_of(kZarrNodeFiles, has))
        names.insert(name);
    }
    const std::string prefix = joined_key(key, "");
    const ConsolidatedMetadata& copies = consolidated();
    for (auto next = copies.lower_bound(prefix);
         next != copies.end() && next->first.starts_with(prefix); ++next) {
      const std::string member = next->first.substr(0, next->first.find('/', prefix.size()));
      if (is_consolidated(member)) names.insert(member.substr(prefix.size()));
    }
    return {names.begin(), names.end()};
  }

 private:
  // An array of a series grows before its group commits the step, and a job may be killed between.
  ZarrMetadata without_uncommitted_step(const std::string& key, ZarrMetadata metadata) const {
    StoredEntry& array = metadata.entry;
    if (!metadata.is_ours || array.dimension_names.empty() ||
        array.dimension_names[0] != kSeriesTime)
      return metadata;
    const std::string group = key.empty() ? "../" : key.substr(0, key.rfind('/') + 1);
    const std::lock_guard lock(mutex_);
    if (!committed_steps_.contains(group))
      committed_steps_[group] = committed_steps_in(own_text(group + "zarr.json").value_or(""));
    array.shape[0] = std::min(array.shape[0], committed_steps_.at(group));
    return metadata;
  }

  std::optional<std::string> own_text(const std::string& key) const { return files_->text(key); }

  std::optional<std::string> consolidated_text(const std::string& key) const {
    const auto found = consolidated().find(key);
    return found != consolidated().end() ? std::optional(found->second) : std::nullopt;
  }

  bool is_consolidated(const std::string& key) const {
    return std::ranges::any_of(kZarrNodeFiles, [&](const char* file) {
      return consolidated().contains(joined_key(key, file));
    });
  }

  const ConsolidatedMetadata& consolidated() const {
    const std::lock_guard lock(mutex_);
    if (consolidated_) return *consolidated_;
    ConsolidatedMetadata copies;
    const std::string key = joined_key(root_, ".zmetadata");
    if (const std::optional<std::string> text = own_text(joined_key(root_, "zarr.json"))) {
      copies = parse_consolidated3(*text);
    } else if (const auto file = files_->open(key); file && file->size() <= kMaxMetadataBytes) {
      copies = parse_consolidated2(own_text(key).value_or("{}"));
    }
    consolidated_.emplace();
    for (auto& [name, text] : copies) (*consolidated_)[joined_key(root_, name)] = std::move(text);
    return *consolidated_;
  }

  std::shared_ptr<const FileTree> files_;
  std::string root_;
  mutable std::mutex mutex_;
  mutable std::optional<ConsolidatedMetadata> consolidated_;
  // These are kept by group, so that all arrays of a series that is growing have one length.
  mutable std::map<std::string, int64_t> committed_steps_;
};

std::unique_ptr<StoreNode> open_zarr_node(const std::shared_ptr<const ZarrHierarchy>& store,
                                          const std::string& key,
                                          std::optional<ZarrMetadata> metadata,
                                          bool needs_all_chunks);

class ZarrNode final : public StoreNode {
 public:
  ZarrNode(std::shared_ptr<const ZarrHierarchy> store, std::string key, ZarrMetadata metadata,
           bool needs_all_chunks)
      : store_(std::move(store)),
        key_(std::move(key)),
        metadata_(std::move(metadata)),
        needs_all_chunks_(needs_all_chunks) {
    require_zarr_compressors(metadata_.coding);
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
    return entry_.is_array ? std::vector<std::string>() : store_->members_of(key_);
  }

  std::unique_ptr<StoreNode> open(const std::string& name) const override {
    return open_zarr_node(store_, joined_key(key_, name), metadata_of(name), needs_all_chunks_);
  }

  std::optional<TextArray> read_texts(const std::string& name) const override {
    std::optional<ZarrMetadata> metadata = metadata_of(name);
    const std::shared_ptr<TextTable> table = metadata ? metadata->coding.texts : nullptr;
    if (table == nullptr) return std::nullopt;
    const ZarrNode array(store_, joined_key(key_, name), std::move(*metadata), needs_all_chunks_);
    const Shape& shape = array.entry().shape;
    std::vector<int64_t> indices(shape.numel());
    array.read(whole(shape), compact_region(indices.data(), DType::kInt64, shape));
    return TextArray{array.entry(), table->texts_at(indices)};
  }

 private:
  std::optional<ZarrMetadata> metadata_of(const std::string& name) const {
    if (entry_.is_array) return std::nullopt;
    return store_->metadata_of_member(joined_key(key_, name));
  }

  // If a save has replaced the array, its chunks seem to be absent, and would read as the fill
  // value.
  void check_not_replaced() const {
    if (store_->files().identity_of(key_) != identity_)
      fail_io("was replaced while it was read; read it again");
  }

  void read_chunk(const std::string& name, const Box& part, const Region& to) const {
    const ChunkCoding& coding = metadata_.coding;
    if (to.dtype != coding.fill.dtype()) {
      const Tensor wide = Tensor::empty(part.shape, coding.fill.dtype());
      read_chunk(name, part, wide.region());
      return cast(to, wide.region());
    }
    const std::unique_ptr<ByteSource> file = store_->files().open(joined_key(key_, name));
    if (file == nullptr && needs_all_chunks_) {
      check_not_replaced();
      fail_io("is missing the chunk %s, which was saved with it; restore it", name);
    }
    if (file == nullptr) return fill(to, coding.fill);
    with_error_subject("has a chunk " + name + " that", [&] {
      coding.read(*file, part, to);
      // A zip archive has a checksum for each file, but a shard is too large to read for that.
      if (coding.inner == nullptr && file->checksum_term(0, 1) != 0) fail_overall_checksum();
    });
  }

  std::shared_ptr<const ZarrHierarchy> store_;
  std::string key_;
  ZarrMetadata metadata_;
  bool needs_all_chunks_;
  uint64_t identity_ = store_->files().identity_of(key_);
};

std::unique_ptr<StoreNode> open_zarr_node(const std::shared_ptr<const ZarrHierarchy>& store,
                                          const std::string& key,
                                          std::optional<ZarrMetadata> metadata,
                                          bool needs_all_chunks) {
  if (!metadata) return nullptr;
  if (metadata->coding.texts != nullptr)
    fail_io(
        "holds elements that no dtype matches (text); save booleans, or numbers of up to 64 bits");
  return with_packed_tensors(
      store->files(), key,
      std::make_unique<ZarrNode>(store, key, std::move(*metadata), needs_all_chunks));
}

}  // namespace

std::unique_ptr<StoreNode> open_zarr(const std::shared_ptr<const FileTree>& files,
                                     const std::string& key, bool needs_all_chunks) {
  const auto store = std::make_shared<const ZarrHierarchy>(files, key);
  return open_zarr_node(store, key, store->metadata_at(key), needs_all_chunks);
}

}  // namespace shardtensor::internal

#endif
