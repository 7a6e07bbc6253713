#include <algorithm>
#include <filesystem>
#include <mutex>
#include <set>

#include "shardtensor/base/util/file.h"
#include "shardtensor/io/data/attributes.h"
#include "shardtensor/io/data/reader_state.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/decoded_store.h"

namespace shardtensor {

using namespace internal;

namespace {

// Returns the array `name` of a group, or null if the group has no such array.
Field array_in(const StoreNode& group, const std::string& name) {
  Field found;
  with_error_subject("has a field " + in_quotes(name) + " that",
                     [&] { found = open_below(group, name, /*may_be_missing=*/true); });
  return found != nullptr && found->entry().is_array ? found : nullptr;
}

class ArraySource final : public SampleSource {
 public:
  ArraySource(const std::string& path, const std::string& pattern, data::FieldOptions options,
              bool raw)
      : options_(std::move(options)), raw_(raw) {
    if (options_.subsampling.n_points.has_value() == options_.subsampling.target_keys.empty())
      fail_argument(
          "cannot be subsampled without both n_points and target_keys; give both, or neither");
    refresh_path(path);
    const auto has = [&](const char* file) {
      return std::filesystem::exists(std::filesystem::path(path) / file);
    };
    is_stack_ = !std::filesystem::is_directory(path) || has("zarr.json") || has(".zgroup") ||
                has(".zarray");
    paths_ = is_stack_ ? std::vector{path} : paths_matching(path, pattern);
    size_ = std::ssize(paths_);
    for (auto& [name, tensor] : options_.defaults) tensor = tensor.to(Device::cpu());
    with_error_subject(is_stack_ ? "" : "has a first sample " + in_quotes(paths_[0]) + " that",
                       [&] { infer_fields_and_size(*group_at(0)); });
  }

  int64_t size() const override { return size_; }
  std::string path_of(int64_t index) const override { return paths_[is_stack_ ? 0 : index]; }

  SamplePlan plan(int64_t index, SampleRng& rng) const override {
    const Field group = group_at(is_stack_ ? 0 : index);
    const auto array = [&](const std::string& name) {
      Field found = array_in(*group, name);
      if (found != nullptr && found->has_overall_checksum())
        found = verified_once(found, {is_stack_ ? 0 : index, name});
      if (found == nullptr || !is_stack_) return found;
      if (const Shape& shape = found->entry().shape; shape.empty() || shape[0] != size_)
        fail_io("has a field %s of shape %s, in a stack of %d samples; leave it out of the fields",
                in_quotes(name), to_string(shape), size_);
      return sample_of_stack(found, index);
    };
    const std::map<std::string, Field> targets = windowed_targets(array, rng);
    SamplePlan plan = {{}, file_metadata(path_of(index))};
    if (is_stack_) plan.metadata["sample_index"] = index;
    for (const std::string& name : options_.fields) {
      const Field field = targets.contains(name) ? targets.at(name) : array(name);
      plan.fields[{name}] = field != nullptr ? field : substitute_for(*group, name);
    }
    return plan;
  }

  void close() override {
    const std::lock_guard lock(mutex_);
    groups_.clear();
    verified_.clear();
  }

 private:
  // A key is the index of a file, and the name of an array in that file.
  using ArrayKey = std::pair<int64_t, std::string>;

  // Makes the first read of `array` compare its checksum. The comparison follows the read and
  // continues from it, so it costs nothing more if the whole array was read.
  Field verified_once(const Field& array, const ArrayKey& key) const {
    return with_read_callback(array, [this, array, key] {
      std::unique_lock lock(mutex_);
      if (verified_.contains(key)) return;
      lock.unlock();
      array->verify();
      lock.lock();
      verified_.insert(key);
    });
  }

  void infer_fields_and_size(const StoreNode& group) {
    const std::vector<std::string> members = group.members();
    if (options_.fields.empty()) {
      std::ranges::copy_if(
          members, std::back_inserter(options_.fields),
          [&](const std::string& name) { return array_in(group, name) != nullptr; });
    }
    if (options_.fields.empty())
      fail_io("has no arrays of its own; name the fields, or a folder of samples");
    if (!is_stack_) return;
    std::vector<std::string> candidates = options_.fields;
    candidates.insert(candidates.end(), members.begin(), members.end());
    for (const std::string& name :
         options_.index_key.empty() ? candidates : std::vector{options_.index_key}) {
      const Field first = array_in(group, name);
      if (first == nullptr || first->entry().shape.empty()) continue;
      size_ = first->entry().shape[0];
      if (size_ > 0) return;
    }
    fail_io(
        "has no array with samples along its first dimension; check the fields and the index_key");
  }

  Field group_at(int64_t index) const {
    constexpr size_t kMaxOpen = 64;
    std::unique_lock lock(mutex_);
    if (groups_.contains(index)) return groups_.at(index);
    lock.unlock();
    Field group = decoded_unless(raw_, open_stored(paths_[index]));
    if (group->entry().is_array)
      fail_io("is a bare array; put it in a group, or read it with load");
    lock.lock();
    if (groups_.size() < kMaxOpen) groups_[index] = group;
    return group;
  }

  std::map<std::string, Field> windowed_targets(absl::FunctionRef<Field(const std::string&)> array,
                                                SampleRng& rng) const {
    std::map<std::string, Field> targets;
    std::optional<RowWindow> window;
    for (const std::string& name : options_.subsampling.target_keys) {
      const Field target = array(name);
      if (target == nullptr) continue;
      const Shape& shape = target->entry().shape;
      if (shape.empty() || (window && shape[0] != window->length))
        fail_io("has a target %s of shape %s; all targets need rows, and as many as the first",
                in_quotes(name), to_string(shape));
      if (!window) window = rng.window(*options_.subsampling.n_points, shape[0]);
      targets[name] = rows_of(target, *window);
    }
    return targets;
  }

  Field substitute_for(const StoreNode& group, const std::string& name) const {
    const std::string& attributes = group.entry().attributes;
    Tensor tensor;
    with_error_subject("has an attribute " + in_quotes(name) + " that",
                       [&] { tensor = attribute_tensor(attributes, name); });
    if (!tensor.defined() && options_.defaults.contains(name)) tensor = options_.defaults.at(name);
    if (tensor.defined()) return field_of(tensor);
    std::vector<std::string> available = group.members();
    for (const std::string& key : attribute_names(attributes)) available.push_back(key);
    fail_io("has no field %s, but %s; give it a default", in_quotes(name), quoted_list(available));
  }

  data::FieldOptions options_;
  bool raw_;
  bool is_stack_ = false;
  std::vector<std::string> paths_;
  int64_t size_ = 0;
  mutable std::mutex mutex_;
  mutable std::map<int64_t, Field> groups_;
  mutable std::set<ArrayKey> verified_;
};

data::Reader array_reader(const char* name, const char* pattern, const std::string& path,
                          const data::FieldOptions& fields, const data::ReaderOptions& options) {
  return make_reader(name, path, options, [&] {
    return std::make_unique<ArraySource>(path, options.pattern.empty() ? pattern : options.pattern,
                                         fields, options.raw);
  });
}

}  // namespace

data::Reader data::zarr_reader(const std::string& path, const FieldOptions& fields,
                               const ReaderOptions& options) {
  return array_reader("zarr_reader", "*.zarr", path, fields, options);
}

data::Reader data::numpy_reader(const std::string& path, const FieldOptions& fields,
                                const ReaderOptions& options) {
  return array_reader("numpy_reader", "*.npz", path, fields, options);
}

data::Reader data::hdf5_reader(const std::string& path, const FieldOptions& fields,
                               const ReaderOptions& options) {
  return array_reader("hdf5_reader", "*.h5", path, fields, options);
}

}  // namespace shardtensor
