#include "shardtensor/io/file_tree.h"

#include "shardtensor/io/errors.h"

namespace shardtensor::internal {

std::optional<std::string> FileTree::text(const std::string& key) const {
  const std::unique_ptr<ByteSource> file = open(key);
  if (file == nullptr) return std::nullopt;
  if (file->size() > kMaxMetadataBytes)
    fail_io("has %d bytes of metadata in %s, over the limit of %d; move them to an array",
            file->size(), in_quotes(key), kMaxMetadataBytes);
  std::string text(file->size(), '\0');
  file->read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string joined_key(const std::string& parent, const std::string& name) {
  return parent.empty() ? name : parent + "/" + name;
}

}  // namespace shardtensor::internal
