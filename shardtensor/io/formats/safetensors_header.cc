#include "shardtensor/build_options.h"

// Checkpoints, which need only Zarr, write safetensors too.
#if SHARDTENSOR_WITH_JSON || SHARDTENSOR_WITH_ZARR

#include "shardtensor/io/formats/safetensors_header.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <set>
#include <tuple>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/folder.h"
#include "shardtensor/io/formats/json.h"
#include "shardtensor/io/formats/safetensors_dtypes.h"
#include "shardtensor/tensor/npy_header.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kHeaderLengthBytes = 8;

// Refuses what the JSON library would let pass: a key that an object has twice, of which it keeps
// the last, nesting so deep that copying it would overflow the stack, and so many values that they
// would take far more memory than their text.
class StrictJsonCheck final : public Json::json_sax_t {
 public:
  explicit StrictJsonCheck(const char* part) : part_(part) {}

  bool null() override { return count_value(); }
  bool boolean(bool /*value*/) override { return count_value(); }
  bool number_integer(number_integer_t /*value*/) override { return count_value(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count_value(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override {
    return count_value();
  }
  bool string(string_t& /*value*/) override { return count_value(); }
  bool binary(binary_t& /*value*/) override { return count_value(); }
  bool start_object(size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_array() override { return leave(); }

  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second)
      fail_io("has the name %s twice in %s; write it again", in_quotes(name), part_);
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    fail_io("has damaged JSON in %s (%s); write or copy it again", part_, in_quotes(error.what()));
  }

 private:
  bool count_value() {
    constexpr int64_t kMaxValues = 2000000;
    if (++values_ > kMaxValues)
      fail_io("has over %d JSON values in %s; list fewer tensors there", kMaxValues, part_);
    return true;
  }

  bool enter() {
    constexpr size_t kMaxLevels = 64;
    if (keys_.size() == kMaxLevels)
      fail_io("has JSON more than %d deep in %s; flatten it", kMaxLevels, part_);
    keys_.emplace_back();
    return count_value();
  }

  bool leave() {
    keys_.pop_back();
    return true;
  }

  const char* part_;
  int64_t values_ = 0;
  std::vector<std::set<std::string>> keys_;
};

Json parse_strict_object(const std::string& text, const char* part) {
  // The JSON library would take a NUL for the end of the text.
  if (text.find('\0') != std::string::npos)
    fail_io("has a NUL byte in %s, which has to be JSON in UTF-8; write or copy it again", part);
  StrictJsonCheck check(part);
  Json::sax_parse(text, &check);
  Json root = Json::parse(text);
  if (!root.is_object()) fail_io("has no JSON object in %s; write it again", part);
  return root;
}

bool is_list_of_counts(const Json& list) {
  return list.is_array() && std::all_of(list.begin(), list.end(),
                                        [](const Json& item) { return item.is_number_unsigned(); });
}

// The size of a dtype from a later release of the format is not known, and so is not checked.
void check_safetensors_size(const SafetensorsEntry& entry) {
  const SafetensorsDType* dtype = find_safetensors_dtype(entry.dtype);
  if (dtype == nullptr) return;
  uint64_t bits = 1;
  bool overflows = false;
  for (const uint64_t extent : entry.shape)
    overflows |= __builtin_mul_overflow(bits, extent, &bits);
  if (overflows || __builtin_mul_overflow(bits, dtype->bits, &bits))
    fail_io("has a shape whose size overflows 64 bits; write it again");
  if (bits % 8 != 0) fail_io("has %d bits, which are not whole bytes; write it again", bits);
  if (bits / 8 != entry.end - entry.begin)
    fail_io("has %d bytes where %d belong; write it again", entry.end - entry.begin, bits / 8);
}

SafetensorsEntry safetensors_entry_in(const Json& description) {
  const Json& dtype = json_member(description, "dtype");
  const Json& shape = json_member(description, "shape");
  const Json& offsets = json_member(description, "data_offsets");
  if (!dtype.is_string()) fail_field("dtype", dtype, "a name such as F32");
  if (!is_list_of_counts(shape))
    fail_field("shape", shape, "a list of whole numbers that are not negative");
  if (!is_list_of_counts(offsets) || offsets.size() != 2 || offsets[0] > offsets[1] ||
      offsets[1].get<uint64_t>() > INT64_MAX)
    fail_field("data_offsets", offsets, "a start, and an end that is not before it");
  SafetensorsEntry entry = {dtype.get<std::string>(), shape.get<std::vector<uint64_t>>(),
                            offsets[0].get<uint64_t>(), offsets[1].get<uint64_t>()};
  check_safetensors_size(entry);
  return entry;
}

std::string safetensors_metadata_in(const Json& metadata) {
  if (metadata.is_null()) return "{}";
  if (!metadata.is_object() || !std::all_of(metadata.begin(), metadata.end(),
                                            [](const Json& item) { return item.is_string(); }))
    fail_field(kSafetensorsMetadataKey, metadata, "an object of strings");
  return text_of(metadata);
}

void check_data_is_covered(const SafetensorsHeader& header, int64_t data_bytes) {
  std::vector<std::tuple<uint64_t, uint64_t, std::string_view>> ranges;
  ranges.reserve(header.tensors.size());
  for (const auto& [name, entry] : header.tensors)
    ranges.emplace_back(entry.begin, entry.end, name);
  std::ranges::sort(ranges);
  uint64_t covered = 0;
  std::string_view previous;
  for (const auto& [begin, end, name] : ranges) {
    if (begin < covered)
      fail_io("has the tensors %s and %s, which overlap; write it again", in_quotes(previous),
              in_quotes(name));
    if (begin > covered)
      fail_io("has a hole of %d bytes before the tensor %s; write it again", begin - covered,
              in_quotes(name));
    covered = end;
    previous = name;
  }
  const auto needed = static_cast<int64_t>(covered);
  if (needed > data_bytes) fail_truncated("its data", needed, data_bytes);
  if (needed < data_bytes)
    fail_io("has %d bytes after its last tensor; write or copy it again", data_bytes - needed);
}

void check_safetensors_header_length(uint64_t length) {
  if (length > kMaxMetadataBytes)
    fail_io("has a header of %d bytes, over the limit of %d; put fewer tensors in one file", length,
            kMaxMetadataBytes);
}

std::string path_within_index_folder(const std::string& name, const Json& value) {
  const std::string text = value.is_string() ? value.get<std::string>() : "";
  const std::filesystem::path path = text;
  if (text.empty() || text.find('\0') != std::string::npos || path.is_absolute() ||
      std::find(path.begin(), path.end(), "..") != path.end())
    fail_io("puts the tensor %s in %s, and needs a file within its own folder", in_quotes(name),
            in_quotes(value.is_string() ? text : text_of(value)));
  return path.lexically_normal();
}

}  // namespace

SafetensorsHeader read_safetensors_header(const ByteSource& file) {
  const int64_t rest = file.size() - kHeaderLengthBytes;
  if (rest < 0) fail_truncated("the length of its header", kHeaderLengthBytes, file.size());
  uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  check_safetensors_header_length(length);
  const auto text_bytes = static_cast<int64_t>(length);
  if (text_bytes > rest) fail_truncated("its header", text_bytes, rest);
  std::string text(length, '\0');
  file.read(kHeaderLengthBytes, std::as_writable_bytes(std::span(text)));

  SafetensorsHeader header = {.data_start = kHeaderLengthBytes + text_bytes};
  const Json root = parse_strict_object(text, "its header");
  for (const auto& item : root.items()) {
    if (item.key() == kSafetensorsMetadataKey) {
      header.metadata = safetensors_metadata_in(item.value());
    } else {
      with_error_subject("has a tensor " + in_quotes(item.key()) + " that",
                         [&] { header.tensors[item.key()] = safetensors_entry_in(item.value()); });
    }
  }
  check_data_is_covered(header, rest - text_bytes);
  return header;
}

std::string format_safetensors_header(const SafetensorsHeader& header) {
  std::string text = absl::StrFormat(R"({"%s":%s)", kSafetensorsMetadataKey, header.metadata);
  for (const auto& [name, entry] : header.tensors) {
    const std::string key = text_of(name);
    // Bytes that are not UTF-8 have been replaced in the key.
    if (name == kSafetensorsMetadataKey || Json::parse(key) != name)
      fail_argument("cannot have the name %s, which is reserved or is not UTF-8; choose another",
                    in_quotes(name));
    absl::StrAppendFormat(&text, R"(,%s:{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]})", key,
                          entry.dtype, absl::StrJoin(entry.shape, ","), entry.begin, entry.end);
  }
  text += '}';
  text.append((8 - text.size() % 8) % 8, ' ');
  const uint64_t length = text.size();
  check_safetensors_header_length(length);
  text.insert(0, kHeaderLengthBytes, '\0');
  std::memcpy(text.data(), &length, sizeof length);
  return text;
}

SafetensorsIndex parse_safetensors_index(const std::string& text) {
  const Json root = parse_strict_object(text, "the index");
  const Json& weights = json_member(root, "weight_map");
  if (!weights.is_object())
    fail_io(
        "is JSON with no object \"weight_map\", and so is not an index of safetensors files; name "
        "a file such as model.safetensors.index.json");
  SafetensorsIndex index;
  if (json_member(root, "metadata").is_object()) index.metadata = text_of(root["metadata"]);
  for (const auto& item : weights.items())
    index.paths[item.key()] = path_within_index_folder(item.key(), item.value());
  return index;
}

}  // namespace shardtensor::internal

#endif
