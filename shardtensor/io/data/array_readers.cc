#include <algorithm>
#include <filesystem>
#include <mutex>
#include <set>

#include "shardtensor/base/util/file.h"
#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/io/data/attributes.h"
#include "shardtensor/io/data/reader_state.h"
#include "shardtensor/io/data/row_major_copy.h"
#include "shardtensor/io/data/sample_block_cache.h"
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

// Returns the dimension of `array` that is called `name`, or nothing if it has none.
std::optional<int> dimension_called(const StoredEntry& array, const std::string& name) {
  const std::vector<std::string>& names = array.dimension_names;
  const auto found = std::ranges::find(names, name);
  return found != names.end() ? std::optional(static_cast<int>(found - names.begin()))
                              : std::nullopt;
}

class ArraySource final : public SampleSource {
 public:
  // With a `dimension`, every file is a stack along the dimension of that name.
  ArraySource(const std::string& path, const std::string& pattern, data::FieldOptions options,
              bool raw, std::optional<std::string> dimension)
      : options_(std::move(options)), raw_(raw), dimension_(std::move(dimension)) {
    if (options_.subsampling.n_points.has_value() == options_.subsampling.target_keys.empty())
      fail_argument(
          "cannot be subsampled without both n_points and target_keys; give both, or neither");
    if (dimension_ && dimension_->empty())
      fail_argument("needs the name of the dimension that the samples lie along; give one");
    refresh_path(path);
    const auto has = [&](const char* file) {
      return std::filesystem::exists(std::filesystem::path(path) / file);
    };
    const bool is_one_file = !std::filesystem::is_directory(path) || has("zarr.json") ||
                             has(".zgroup") || has(".zarray") || has(".zmetadata");
    is_stack_ = is_one_file || dimension_;
    paths_ = is_one_file ? std::vector{path} : paths_matching(path, pattern);
    for (auto& [name, tensor] : options_.defaults) tensor = tensor.to(Device::cpu());
    const auto subject = [&](const std::string& file) {
      if (is_one_file) return std::string();
      return (is_stack_ ? "has a file " : "has a first sample ") + in_quotes(file) + " that";
    };
    with_error_subject(subject(paths_[0]), [&] { infer_fields(*group_at(0)); });
    for (int64_t file = 0; file < std::ssize(paths_); ++file) {
      with_error_subject(subject(paths_[file]), [&] {
        starts_.push_back(starts_.back() + (is_stack_ ? length_of_stack(*group_at(file)) : 1));
      });
    }
    if (starts_.back() == 0) fail_io("has no samples, since that dimension is empty");
  }

  int64_t size() const override { return starts_.back(); }
  std::string path_of(int64_t index) const override { return paths_[file_of(index)]; }

  SamplePlan plan(int64_t index, SampleRng& rng) const override {
    const int64_t file = file_of(index);
    const Field group = group_at(file);
    const auto array = [&](const std::string& name) {
      return array_of_sample(*group, name, index);
    };
    const std::map<std::string, Field> targets = windowed_targets(array, rng);
    SamplePlan plan = {{}, file_metadata(paths_[file]), left_out_};
    if (is_stack_) plan.metadata["sample_index"] = index - starts_[file];
    for (const std::string& name : options_.fields) {
      const Field field = targets.contains(name) ? targets.at(name) : array(name);
      plan.fields[{name}] = field != nullptr ? field : substitute_for(*group, name);
    }
    return plan;
  }

  void close() override {
    const std::lock_guard lock(mutex_);
    groups_ = LruList<OpenGroup>(kMaxOpenGroups);
    blocks_.clear();
    kept_arrays_.clear();
    verified_.clear();
  }

 private:
  // A key is the index of a file, and the name of an array in that file.
  using ArrayKey = std::pair<int64_t, std::string>;
  struct OpenGroup {
    int64_t file;
    Field group;
  };

  static constexpr size_t kMaxOpenGroups = 64;

  int64_t file_of(int64_t index) const {
    return std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
  }

  Field array_of_sample(const StoreNode& group, const std::string& name, int64_t index) const {
    const int64_t file = file_of(index);
    const Field stored = stored_array(group, {file, name});
    if (stored == nullptr) return nullptr;
    Field found = stored->has_overall_checksum() ? verified_once(stored, {file, name}) : stored;
    const std::optional<int> dim = dimension_ ? dimension_called(stored->entry(), *dimension_) : 0;
    if (!is_stack_ || !dim) return found;
    const int64_t length = starts_[file + 1] - starts_[file];
    if (const Shape& shape = stored->entry().shape; shape.empty() || shape[*dim] != length)
      fail_io("has a field %s of shape %s, in a stack of %d samples; leave it out of the fields",
              in_quotes(name), to_string(shape), length);
    if (const Shape& chunks = stored->entry().smallest_chunks();
        !chunks.empty() && chunks[*dim] > 1)
      found = through_block_cache(found, *dim, {file, name});
    return sample_of_stack(found, *dim, index - starts_[file]);
  }

  Field through_block_cache(const Field& stack, int dim, const ArrayKey& key) const {
    const int64_t block_bytes = SampleBlockCache::kMaxBytes / std::ssize(options_.fields);
    const std::string text = joined_key(std::to_string(key.first), key.second);
    return with_read(stack, [=, this](const Box& box, const Region& to) {
      blocks_.read(*stack, text, dim, block_bytes, box, to);
    });
  }

  // The arrays of a stack in an archive stay open, since a compressed one would otherwise be
  // inflated from its start for every sample.
  Field stored_array(const StoreNode& group, const ArrayKey& key) const {
    std::unique_lock lock(mutex_);
    if (kept_arrays_.contains(key)) return kept_arrays_.at(key);
    lock.unlock();
    Field array = array_in(group, key.second);
    if (array == nullptr || !is_stack_ || !array->has_overall_checksum()) return array;
    if (array->entry().format.find("Fortran order") != std::string::npos)
      array = with_row_major_copy(array);
    lock.lock();
    return kept_arrays_.try_emplace(key, array).first->second;
  }

  // Makes the first read of `array` compare its checksum. The comparison follows the read and
  // continues from it, so it costs nothing more if the whole array was read.
  Field verified_once(const Field& array, const ArrayKey& key) const {
    return with_read(array, [this, array, key](const Box& box, const Region& to) {
      array->read(box, to);
      std::unique_lock lock(mutex_);
      if (verified_.contains(key)) return;
      lock.unlock();
      array->verify();
      lock.lock();
      verified_.insert(key);
    });
  }

  void infer_fields(const StoreNode& group) {
    if (!options_.fields.empty()) return;
    for (const std::string& name : group.members()) {
      const StoredEntry entry = entry_of_member(group, name);
      if (cannot_be_tensor(entry.problem)) {
        left_out_.push_back(name);
      } else if (!entry.problem.empty()) {
        fail_member(group, entry, name);
      } else if (entry.is_array &&
                 (!dimension_ || (name != *dimension_ && dimension_called(entry, *dimension_)))) {
        options_.fields.push_back(name);
      }
    }
    if (!options_.fields.empty()) return;
    if (dimension_) {
      length_of_stack(group);
      fail_io("has only a coordinate along %s; name the fields", in_quotes(*dimension_));
    }
    fail_io("has no arrays of its own; name the fields, or a folder of samples");
  }

  int64_t length_of_stack(const StoreNode& group) {
    std::vector<std::string> candidates = options_.fields;
    const size_t named = candidates.size();
    std::ranges::copy(group.members(), std::back_inserter(candidates));
    if (!options_.index_key.empty()) candidates = {options_.index_key};
    for (size_t index = 0; dimension_ && index < named; ++index)
      check_units_of_time(group, options_.fields[index]);
    std::set<std::string> dimensions;
    for (size_t index = 0; index < candidates.size(); ++index) {
      // A member that is no field may be anything.
      if (index >= named && !entry_of_member(group, candidates[index]).is_array) continue;
      const Field array = array_in(group, candidates[index]);
      if (array == nullptr || array->entry().shape.empty()) continue;
      const StoredEntry& entry = array->entry();
      if (!dimension_ && entry.shape[0] > 0) return entry.shape[0];
      if (!dimension_) continue;
      if (const std::optional<int> dim = dimension_called(entry, *dimension_))
        return entry.shape[*dim];
      dimensions.insert(entry.dimension_names.begin(), entry.dimension_names.end());
    }
    if (dimension_)
      fail_io("has no variable along the dimension %s, but along %s; name one of those",
              in_quotes(*dimension_), quoted_list({dimensions.begin(), dimensions.end()}));
    fail_io(
        "has no array with samples along its first dimension; check the fields and the index_key");
  }

  // Times stay numbers, and files often count them from their own first day.
  void check_units_of_time(const StoreNode& group, const std::string& name) {
    if (paths_.size() == 1) return;
    const Field field = array_in(group, name);
    if (field == nullptr) return;
    const std::string units = attribute_text(field->entry().attributes, "units");
    const std::string& first = first_units_.try_emplace(name, units).first->second;
    if (units != first && (name == dimension_ || first.find(" since ") != std::string::npos))
      fail_io(
          "has %s in %s, and the first file in %s; leave it out of the fields, or write all files "
          "with the same units",
          in_quotes(name), in_quotes(units), in_quotes(first));
  }

  Field group_at(int64_t index) const {
    const auto is_wanted = [&](const OpenGroup& open) { return open.file == index; };
    std::unique_lock lock(mutex_);
    if (const OpenGroup* open = groups_.find(is_wanted)) return open->group;
    lock.unlock();
    Field group = decoded_unless(raw_, open_stored(paths_[index]));
    if (group->entry().is_array)
      fail_io("is a bare array; put it in a group, or read it with load");
    lock.lock();
    if (groups_.find(is_wanted) == nullptr) groups_.add({index, group});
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
    fail_io("has no field %s, but %s; check the name, or give it a default", in_quotes(name),
            quoted_list(available));
  }

  data::FieldOptions options_;
  bool raw_;
  std::optional<std::string> dimension_;
  std::map<std::string, std::string> first_units_;
  bool is_stack_ = false;
  std::vector<std::string> paths_;
  // These are the index of each file's first sample, and then the number of samples.
  std::vector<int64_t> starts_ = {0};
  std::vector<std::string> left_out_;
  mutable std::mutex mutex_;
  mutable LruList<OpenGroup> groups_{kMaxOpenGroups};
  mutable SampleBlockCache blocks_;
  mutable std::map<ArrayKey, Field> kept_arrays_;
  mutable std::set<ArrayKey> verified_;
};

data::Reader array_reader(const char* name, const char* pattern, const std::string& path,
                          const data::FieldOptions& fields, const data::ReaderOptions& options,
                          const std::optional<std::string>& dimension = {}) {
  return make_reader(name, path, options, [&] {
    return std::make_unique<ArraySource>(path, options.pattern.empty() ? pattern : options.pattern,
                                         fields, options.raw, dimension);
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

data::Reader data::netcdf_reader(const std::string& path, const std::string& dimension,
                                 const FieldOptions& fields, const ReaderOptions& options) {
  return array_reader("netcdf_reader", "*.nc", path, fields, options, dimension);
}

}  // namespace shardtensor
