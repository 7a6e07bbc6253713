#include "shardtensor/io/checkpoint/packed_tensors.h"

#include <algorithm>
#include <set>

#include "shardtensor/io/errors.h"

namespace shardtensor::internal {
namespace {

[[noreturn]] void fail_without_packed_file() {
  fail_io("is missing the file %s; restore it", kPackedFile);
}

std::string packed_bytes_at(const ByteSource& file, int64_t offset, int64_t count) {
  if (offset < 0 || count > file.size() - offset)
    fail_io("reaches beyond the end of %s; restore that", kPackedFile);
  std::string bytes(count, '\0');
  file.read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

class PackedTensor final : public StoreNode {
 public:
  PackedTensor(std::shared_ptr<const ByteSource> file, const ManifestEntry& listed)
      : file_(std::move(file)), offset_(listed.offset.value_or(0)), digest_(listed.digest) {
    check_shape("is absurdly large", listed.shape, item_size(listed.dtype));
    entry_ = {.name = "",
              .is_array = true,
              .format = "safetensors",
              .shape = listed.shape,
              .dtype = listed.dtype};
    if (bytes() > kMaxPackedBytes)
      fail_io("is packed, but has %d bytes, over the limit of %d; restore the checkpoint", bytes(),
              kMaxPackedBytes);
  }

  void read(const Box& box, const Region& to) const override {
    const std::string stored = packed_bytes_at(*file_, offset_, bytes());
    if (checksum_of(stored) != digest_)
      fail_io("fails its CRC-32C checksum in %s; restore that", kPackedFile);
    read_dense(MemoryBytes(std::as_bytes(std::span(stored))), entry_.shape,
               /*is_byte_swapped=*/false, box, to);
  }

 private:
  int64_t bytes() const { return entry_.shape.numel() * item_size(entry_.dtype); }

  std::shared_ptr<const ByteSource> file_;
  int64_t offset_;
  uint64_t digest_;
};

class GroupWithPackedTensors final : public StoreNode {
 public:
  GroupWithPackedTensors(const FileTree& files, const std::string& key,
                         std::unique_ptr<StoreNode> arrays)
      : file_(files.open(joined_key(key, kPackedFile))), arrays_(std::move(arrays)) {
    entry_ = arrays_->entry();
    for (const auto& [name, listed] :
         parse_manifest(files.text(joined_key(key, "zarr.json")).value_or(""))) {
      if (listed.offset) packed_.emplace(array_key(name), listed);
    }
  }

  std::vector<std::string> members() const override {
    const std::vector<std::string> arrays = arrays_->members();
    std::set<std::string> names(arrays.begin(), arrays.end());
    for (const auto& [key, listed] : packed_) names.insert(key);
    return {names.begin(), names.end()};
  }

  std::unique_ptr<StoreNode> open(const std::string& name) const override {
    const auto found = packed_.find(name);
    if (found == packed_.end()) return arrays_->open(name);
    if (file_ == nullptr) fail_without_packed_file();
    return open_packed_tensor(file_, found->second);
  }

 private:
  std::shared_ptr<const ByteSource> file_;
  std::unique_ptr<StoreNode> arrays_;
  Manifest packed_;
};

}  // namespace

void check_packed_file(const Folder& folder, Manifest& manifest) {
  if (!has_packed_tensors(manifest)) return;
  int64_t header_bytes = INT64_MAX;
  for (const auto& [name, entry] : manifest)
    header_bytes = std::min(header_bytes, entry.offset.value_or(INT64_MAX));
  const auto listed = manifest.extract(kPackedFile);
  const std::shared_ptr<const ByteSource> file = open_packed_file(folder);
  if (listed.empty() || listed.mapped().shape != Shape{file->size()} || header_bytes < 0 ||
      header_bytes > 2 * kMaxMetadataBytes ||
      checksum_of(packed_bytes_at(*file, 0, header_bytes)) != listed.mapped().checksum)
    fail_io("has a file %s whose size or header is not what was saved; restore it", kPackedFile);
}

std::shared_ptr<const ByteSource> open_packed_file(const Folder& folder) {
  std::shared_ptr<const ByteSource> file = folder.open(kPackedFile);
  if (file == nullptr) fail_without_packed_file();
  return file;
}

std::unique_ptr<StoreNode> open_packed_tensor(std::shared_ptr<const ByteSource> file,
                                              const ManifestEntry& entry) {
  return std::make_unique<PackedTensor>(std::move(file), entry);
}

std::unique_ptr<StoreNode> with_packed_tensors(const FileTree& files, const std::string& key,
                                               std::unique_ptr<StoreNode> group) {
  const std::string& attributes = group->entry().attributes;
  if (!is_manifest(attributes) || attributes.find(kPackedFile) == std::string::npos) return group;
  return std::make_unique<GroupWithPackedTensors>(files, key, std::move(group));
}

}  // namespace shardtensor::internal
