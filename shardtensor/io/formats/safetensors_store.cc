#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_JSON

#include <filesystem>
#include <mutex>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/flat_group.h"
#include "shardtensor/io/formats/json.h"
#include "shardtensor/io/formats/safetensors_dtypes.h"
#include "shardtensor/io/formats/safetensors_header.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kSafetensorsFormat = "safetensors";

struct SafetensorsFile {
  explicit SafetensorsFile(std::unique_ptr<ByteSource> its_bytes)
      : bytes(std::move(its_bytes)), header(read_safetensors_header(*bytes)) {}

  std::unique_ptr<ByteSource> bytes;
  SafetensorsHeader header;
};

class SafetensorsArray final : public StoreNode {
 public:
  SafetensorsArray(std::shared_ptr<const SafetensorsFile> file, const SafetensorsEntry& stored)
      : file_(std::move(file)),
        data_(*file_->bytes, file_->header.data_start + static_cast<int64_t>(stored.begin),
              static_cast<int64_t>(stored.end - stored.begin)) {
    const SafetensorsDType* dtype = find_safetensors_dtype(stored.dtype);
    if (dtype == nullptr || !dtype->ours)
      fail_io("holds elements that no dtype matches (%s); save it as bfloat16, or a wider dtype",
              in_quotes(stored.dtype));
    entry_ = {.name = "",
              .is_array = true,
              .format = kSafetensorsFormat,
              .shape = extents_in("shape", stored.shape),
              .dtype = *dtype->ours};
  }

  void read(const Box& box, const Region& to) const override {
    read_dense(data_, entry_.shape, /*is_byte_swapped=*/false, box, to);
  }

 private:
  std::shared_ptr<const SafetensorsFile> file_;
  ByteRange data_;
};

// The files of an index, each of which is opened when one of its tensors is first needed.
class IndexedSafetensors {
 public:
  IndexedSafetensors(std::string folder, SafetensorsIndex index)
      : folder_(std::move(folder)), index_(std::move(index)) {}

  const SafetensorsIndex& index() const { return index_; }

  std::unique_ptr<StoreNode> open(const std::string& name) {
    const std::string& path = index_.paths.at(name);
    const std::shared_ptr<const SafetensorsFile> file = file_at(path);
    const auto found = file->header.tensors.find(name);
    if (found == file->header.tensors.end())
      fail_io("is not in %s, where the index puts it; use files and an index of one model",
              in_quotes(path));
    return std::make_unique<SafetensorsArray>(file, found->second);
  }

 private:
  // The error is kept too, so that a damaged header is not parsed again for each of its tensors.
  struct Outcome {
    std::shared_ptr<const SafetensorsFile> file;
    std::optional<Error> error;
  };

  std::shared_ptr<const SafetensorsFile> file_at(const std::string& path) {
    const std::lock_guard lock(mutex_);
    const auto [place, is_new] = outcomes_.try_emplace(path);
    Outcome& outcome = place->second;
    const auto open_indexed_file = [&] {
      refresh_path(joined_key(folder_, path));
      std::unique_ptr<ByteSource> bytes = Folder().open(joined_key(folder_, path));
      if (bytes == nullptr) fail_io("does not exist; put it beside the index");
      if (!starts_as_safetensors(*bytes))
        fail_io("is not a safetensors file; download it again, or convert it");
      outcome.file = std::make_shared<const SafetensorsFile>(std::move(bytes));
    };
    try {
      if (is_new) with_error_subject("is in " + in_quotes(path) + ", which", open_indexed_file);
    } catch (const Error& error) {
      outcome.error = error;
    }
    if (outcome.error) throw Error(*outcome.error);
    return outcome.file;
  }

  std::string folder_;
  SafetensorsIndex index_;
  std::mutex mutex_;
  std::map<std::string, Outcome> outcomes_;
};

}  // namespace

std::unique_ptr<StoreNode> open_safetensors(std::unique_ptr<ByteSource> bytes) {
  const auto file = std::make_shared<const SafetensorsFile>(std::move(bytes));
  const auto open_tensor = [file](const std::string& name) {
    return std::make_unique<SafetensorsArray>(file, file->header.tensors.at(name));
  };
  return std::make_unique<FlatGroup>(FlatArrays{kSafetensorsFormat, file->header.metadata,
                                                names_in_map(file->header.tensors), open_tensor});
}

std::unique_ptr<StoreNode> open_safetensors_index(const std::string& path) {
  // Links are not resolved, since in Hugging Face's cache the index is a link to another folder,
  // where the files have other names.
  const auto files = std::make_shared<IndexedSafetensors>(
      std::filesystem::absolute(path).parent_path(),
      parse_safetensors_index(Folder().text(path).value_or("")));
  const auto open_tensor = [files](const std::string& name) { return files->open(name); };
  return std::make_unique<FlatGroup>(FlatArrays{kSafetensorsFormat, files->index().metadata,
                                                names_in_map(files->index().paths), open_tensor});
}

}  // namespace shardtensor::internal

#endif
