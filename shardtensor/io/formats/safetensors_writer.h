#pragma once

#include <map>
#include <string>

#include "shardtensor/io/folder.h"
#include "shardtensor/io/formats/safetensors_header.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

struct ShapeAndDType {
  Shape shape;
  DType dtype;
};

/// Writes a new safetensors file under a key of a folder. One rank calls `create` first. Then any
/// rank may write elements, and calls `finish` after its last.
class SafetensorsWriter {
 public:
  /// `metadata` is the text of a JSON object of strings. The format lacks complex128, which becomes
  /// float64 with a last dimension of 2.
  SafetensorsWriter(std::string key, const std::map<std::string, ShapeAndDType>& tensors,
                    std::string metadata);

  /// Returns all that precedes the data.
  const std::string& header() const { return header_; }
  int64_t file_bytes() const { return std::ssize(header_) + data_bytes_; }
  /// Returns where a tensor starts in the file.
  int64_t offset_of(const std::string& name) const;

  void create(const Folder& folder) const;
  /// Writes `values`, which are contiguous and on the CPU, at an offset in the file.
  void write(const Folder& folder, int64_t offset, const Tensor& values);
  /// Returns once all that this rank has written is on the disk.
  void finish();

 private:
  std::string key_;
  SafetensorsHeader layout_;
  std::string header_;
  int64_t data_bytes_ = 0;
  // The file stays open from this rank's first write until its sync, which then reports the errors
  // of all those writes.
  FileDescriptor file_;
};

}  // namespace shardtensor::internal
