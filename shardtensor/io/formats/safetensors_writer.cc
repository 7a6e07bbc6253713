#include "shardtensor/io/formats/safetensors_writer.h"

#include "shardtensor/io/formats/safetensors_dtypes.h"

namespace shardtensor::internal {

SafetensorsWriter::SafetensorsWriter(std::string key,
                                     const std::map<std::string, ShapeAndDType>& tensors,
                                     std::string metadata)
    : key_(std::move(key)), layout_{.metadata = std::move(metadata)} {
  // Wider elements come first, so that every tensor is aligned for readers that map the file.
  for (const int64_t item : {16, 8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      if (item_size(tensor.dtype) != item) continue;
      const bool is_pair = tensor.dtype == DType::kComplex128;
      SafetensorsEntry& entry = layout_.tensors[name];
      entry.dtype = find_safetensors_dtype(is_pair ? DType::kFloat64 : tensor.dtype)->name;
      entry.shape.assign(tensor.shape.begin(), tensor.shape.end());
      if (is_pair) entry.shape.push_back(2);
      entry.begin = data_bytes_;
      data_bytes_ += item * tensor.shape.numel();
      entry.end = data_bytes_;
    }
  }
  header_ = format_safetensors_header(layout_);
}

int64_t SafetensorsWriter::offset_of(const std::string& name) const {
  return std::ssize(header_) + static_cast<int64_t>(layout_.tensors.at(name).begin);
}

void SafetensorsWriter::create(const Folder& folder) const {
  // The file has its full size before other ranks open it, or else an NFS client could write zeros
  // over another's part of a page.
  folder.write(key_, header_, data_bytes_);
}

void SafetensorsWriter::write(const Folder& folder, int64_t offset, const Tensor& values) {
  if (file_.number() < 0) file_ = folder.open_to_write(key_);
  const Region region = values.region();
  write_or_fail(file_, offset, {region.data, region.data + region.bytes()});
}

void SafetensorsWriter::finish() {
  const FileDescriptor file = std::move(file_);
  if (file.number() >= 0) sync_or_fail(file);
}

}  // namespace shardtensor::internal
