#include <algorithm>
#include <filesystem>

#include "shardtensor/base/util/file.h"
#include "shardtensor/collectives/trace/traced_call.h"
#include "shardtensor/io/chunk_gathering.h"
#include "shardtensor/io/collective_io.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/zarr_metadata.h"
#include "shardtensor/io/group_update.h"
#include "shardtensor/io/named_arrays.h"
#include "shardtensor/io/replacement.h"
#include "shardtensor/io/zarr_datasets.h"
#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor {

using namespace internal;

namespace {

// One call of either `save`. A lone tensor comes as an array that has its dimensions and
// attributes.
class SaveCall {
 public:
  SaveCall(const std::string& path, const std::vector<NamedArray>& arrays,
           const WriteOptions& options, bool is_lone)
      : path_(path),
        arrays_(arrays),
        options_(options),
        is_lone_(is_lone),
        all_(joined_arrays(arrays, options.coordinates)),
        ranks_("save", arrays[0].values.mesh().state().require_metadata_group("save"),
               subject_of("save", path)) {}

  void run() {
    ranks_.require_same(absl::StrFormat("%s in chunks of %s at level %d along %s%s", path_,
                                        to_string(options_.chunks), options_.zstd_level,
                                        quoted_list(options_.dimensions), describe_layouts(all_)));
    ranks_.agree([&] { plan(); });
    ranks_.require_same(path_ + (is_in_group_ ? " in a Zarr group" : " in a plain folder"));
    std::map<std::string, ShardTensor> tensors =
        tensors_by_name(is_lone_ ? options_.coordinates : all_);
    if (is_lone_) tensors[path_] = arrays_[0].values;
    ranks_.require_same_lineages(tensors);

    CollectiveOutput output(
        ranks_, path_, [&](const std::string& target) { check_save_replaceable(target, format_); },
        [&](const Folder& folder) {
          if (format_ == Format::kNpy) writers_[0].create(folder);
        });
    for (size_t index = 0; index < all_.size(); ++index) {
      gather_chunks("save", without_partial(all_[index].values), writers_[index].grid(),
                    [&](const std::vector<Chunk>& chunks) {
                      ranks_.attempt([&] { writers_[index].write(output.folder(), chunks); });
                    });
    }
    // The group around the path is locked only once all ranks have written their chunks.
    if (is_in_group_) ranks_.agree();
    ranks_.attempt([&] {
      if (ranks_.is_first() && format_ == Format::kZarr) write_metadata(output.folder());
    });
    output.publish(ranks_);
    if (!is_in_group_) return;
    ranks_.agree([&] {
      if (update_) update_->finish();
      update_.reset();
    });
  }

 private:
  // Returns whether the path itself becomes an array, and not a group.
  bool is_bare() const { return format_ == Format::kNpy || (is_lone_ && is_in_group_); }

  void plan() {
    format_ = format_for(path_);
    check_named_arrays(all_, arrays_[0].values.mesh());
    check_dimension_names(options_.dimensions);
    check_written_attributes(options_.attributes);
    if (format_ == Format::kNpy) {
      if (!is_lone_ || all_.size() > 1 || !all_[0].dimensions.empty() ||
          !all_[0].attributes.empty())
        fail_argument(
            "is a .npy file, which holds one array and no names or attributes; save Zarr");
    } else {
      refresh_path(path_);
      is_in_group_ = std::filesystem::exists(
          std::filesystem::path(replaced_path(path_)).replace_filename("zarr.json"));
    }
    if (is_bare() && all_.size() > 1) {
      fail_argument(
          "would be one array of a group, so it cannot hold coordinates; save each of those into "
          "the group, with its dimension's name");
    }
    plan_arrays({});
  }

  void plan_arrays(const LengthsByDimension& lengths_in_group) {
    std::vector<NamedArray> arrays = arrays_;
    if (is_in_group_ && is_lone_)
      arrays[0].name = std::filesystem::path(replaced_path(path_)).filename();
    writers_.clear();
    metadata_.clear();
    for (const StoredEntry& entry : dataset_entries(arrays, options_, lengths_in_group)) {
      writers_.emplace_back(format_, is_bare() ? kStagedKey : joined_key(kStagedKey, entry.name),
                            entry, WriteOptions{entry.chunks, options_.zstd_level});
      metadata_[is_bare() ? "" : entry.name] = writers_.back().metadata();
    }
    if (is_bare()) return;
    const std::string attributes = format_attributes(options_.attributes);
    group_metadata_ = format_consolidated({attributes, metadata_, kWrittenBySave});
    metadata_[""] = format_zarr3({.name = "", .attributes = attributes});
  }

  void write_metadata(const Folder& folder) {
    if (is_in_group_) update_.emplace(path_);
    if (is_bare()) {
      std::vector<std::string> names(all_[0].values.ndim());
      std::ranges::transform(all_[0].dimensions, names.begin(), member_key);
      plan_arrays(lengths_beside(path_, names));
    } else {
      folder.write(joined_key(kStagedKey, "zarr.json"), group_metadata_);
    }
    for (const ArrayWriter& writer : writers_) writer.create(folder);
    if (is_in_group_) update_->begin(metadata_);
  }

  const std::string& path_;
  const std::vector<NamedArray>& arrays_;
  const WriteOptions& options_;
  bool is_lone_;
  // These are the arrays and then the coordinates, in the order of `writers_`.
  std::vector<NamedArray> all_;
  CollectiveIo ranks_;
  Format format_ = {};
  bool is_in_group_ = false;
  std::vector<ArrayWriter> writers_;
  // This has each node's metadata by its key below the path, as a group around the path repeats it.
  std::map<std::string, std::string> metadata_;
  std::string group_metadata_;
  std::optional<GroupUpdate> update_;
};

}  // namespace

void save(const std::string& path, const ShardTensor& tensor, const WriteOptions& options) {
  tensor.state("save");
  const TracedCall call(tensor.mesh().world(), "save", tensor);
  const std::vector<NamedArray> arrays = {
      {kLoneArrayKey, tensor, options.dimensions, options.attributes}};
  WriteOptions for_group = options;
  for_group.attributes.clear();
  SaveCall(path, arrays, for_group, /*is_lone=*/true).run();
}

void save(const std::string& path, const std::vector<NamedArray>& arrays,
          const WriteOptions& options) {
  if (arrays.empty())
    fail_argument("%s has no arrays; give at least one", subject_of("save", path));
  arrays[0].values.state("save");
  const TracedCall call(arrays[0].values.mesh().world(), "save");
  SaveCall(path, arrays, options, /*is_lone=*/false).run();
}

}  // namespace shardtensor
