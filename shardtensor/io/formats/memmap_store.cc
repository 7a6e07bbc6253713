#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_JSON

#include <algorithm>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/json.h"
#include "shardtensor/io/store.h"
#include "shardtensor/tensor/npy_header.h"

namespace shardtensor::internal {
namespace {

class MemmapArray final : public StoreNode {
 public:
  MemmapArray(const Json& description, std::unique_ptr<ByteSource> bytes)
      : bytes_(std::move(bytes)) {
    const std::string type = name_of(json_member(description, "dtype"));
    if (json_member(description, "is_nested") == true)
      fail_io("is a nested tensor, which is not supported");
    entry_ = {
        .name = "",
        .is_array = true,
        .format = "TensorDict",
        .shape = extents_in("shape", json_member(description, "shape")),
        .dtype = dtype_named(type.substr(type.starts_with("torch.") ? type.find('.') + 1 : 0))};
    const int64_t needed = entry_.shape.numel() * item_size(entry_.dtype);
    const int64_t present = bytes_ != nullptr ? bytes_->size() : 0;
    if (present < needed)
      fail_truncated(to_string(entry_.dtype) + " " + to_string(entry_.shape), needed, present);
    if (present > needed) fail_io("has %d bytes where %d belong; write it again", present, needed);
  }

  void read(const Box& box, const Region& to) const override {
    if (bytes_ != nullptr) read_dense(*bytes_, entry_.shape, /*is_byte_swapped=*/false, box, to);
  }

 private:
  // This is null if the array has no elements.
  std::unique_ptr<ByteSource> bytes_;
};

class MemmapGroup final : public StoreNode {
 public:
  MemmapGroup(std::shared_ptr<const Folder> folder, std::string key, Json listing)
      : folder_(std::move(folder)), key_(std::move(key)), listing_(std::move(listing)) {
    entry_.format = "TensorDict";
  }

  std::vector<std::string> members() const override {
    std::vector<std::string> names;
    for (const auto& [name, description] : listing_.items()) {
      if (description.is_object() && name != "_cache") names.push_back(name);
    }
    return names;
  }

  std::unique_ptr<StoreNode> open(const std::string& name) const override {
    const Json& description = json_member(listing_, name.c_str());
    if (!description.is_object()) return nullptr;
    const std::string key = joined_key(key_, name);
    if (description.contains("dtype"))
      return std::make_unique<MemmapArray>(description, folder_->open(key + ".memmap"));
    std::unique_ptr<StoreNode> group = open_memmaps(folder_, key);
    if (group == nullptr) fail_io("is missing %s; restore it", in_quotes(key + "/meta.json"));
    return group;
  }

 private:
  std::shared_ptr<const Folder> folder_;
  std::string key_;
  Json listing_;
};

}  // namespace

std::unique_ptr<StoreNode> open_memmaps(const std::shared_ptr<const Folder>& folder,
                                        const std::string& key) {
  // A tensorclass keeps its tensors one folder down.
  const std::string inner = joined_key(key, "_tensordict");
  const std::string& own = folder->has_folder(inner) ? inner : key;
  const std::optional<std::string> text = folder->text(joined_key(own, "meta.json"));
  return text ? std::make_unique<MemmapGroup>(
                    folder, own, parse_object(*text, in_quotes(joined_key(own, "meta.json"))))
              : nullptr;
}

}  // namespace shardtensor::internal

#endif
