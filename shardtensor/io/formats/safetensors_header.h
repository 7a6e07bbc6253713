#pragma once

// A safetensors file has the length of its header in 8 bytes, then that header in JSON, and then
// the *data*: the little-endian, row-major elements of all tensors, with nothing between them.

#include <map>
#include <string>
#include <vector>

#include "shardtensor/io/bytes.h"

namespace shardtensor::internal {

/// This key of a header holds texts about the file, and so cannot name a tensor.
inline constexpr const char* kSafetensorsMetadataKey = "__metadata__";

struct SafetensorsEntry {
  /// This is the format's name for the dtype, such as "BF16".
  std::string dtype;
  std::vector<uint64_t> shape;
  /// The range of the tensor's bytes is counted from the start of the data.
  uint64_t begin;
  uint64_t end;
};

struct SafetensorsHeader {
  std::map<std::string, SafetensorsEntry> tensors = {};
  /// The metadata is the text of a JSON object.
  std::string metadata = "{}";
  /// This is the data's offset in the file.
  int64_t data_start = 0;
};

/// An index says which of several files holds each tensor.
struct SafetensorsIndex {
  /// The paths are normalised, and lie within the index's folder.
  std::map<std::string, std::string> paths = {};
  std::string metadata = "{}";
};

/// Returns whether the file starts with a length below 4 GiB, and then with a JSON object.
inline bool starts_as_safetensors(const ByteSource& file) {
  std::string start(9, '\0');
  if (file.size() < std::ssize(start)) return false;
  file.read(0, std::as_writable_bytes(std::span(start)));
  return start.ends_with(std::string_view("\0\0\0\0{", 5));
}

/// Reads a file's header, and throws unless its tensors cover the data exactly.
SafetensorsHeader read_safetensors_header(const ByteSource& file);
/// Returns all that precedes the data, which is a multiple of 8 bytes. It ignores `data_start`.
std::string format_safetensors_header(const SafetensorsHeader& header);

SafetensorsIndex parse_safetensors_index(const std::string& text);

}  // namespace shardtensor::internal
