// A Zarr series is a data set whose fields have the time as their first dimension, with one step to
// a chunk. A step's chunks lie beyond the arrays' ends until it is committed.
//
// One rename of the group's zarr.json commits a step for all fields, since that file has the
// consolidated metadata. The arrays' own zarr.json grow before it and shrink after it. So each is
// at least as long as the series, and never has a step whose chunks are missing.

#include <algorithm>
#include <filesystem>

#include "shardtensor/core/from_local.h"
#include "shardtensor/io/chunk_gathering.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/zarr_dimensions.h"
#include "shardtensor/io/formats/zarr_metadata.h"
#include "shardtensor/io/named_arrays.h"
#include "shardtensor/io/replacement.h"
#include "shardtensor/io/series/series_grid.h"
#include "shardtensor/io/series/series_store.h"
#include "shardtensor/io/zarr_datasets.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

// Every step writes the last chunk of times again. With one time to a chunk, xarray would have to
// read a file for each step to open the series.
constexpr int64_t kTimesPerChunk = 1024;
constexpr int64_t kMaxSeriesSteps = 1 << 24;

[[noreturn]] void fail_given_time() {
  fail_argument("names the time itself, so no array or dimension can be \"time\"; leave it out");
}

ShardTensor evenly_spaced_coordinate(const DeviceMesh& mesh, int64_t count, double origin,
                                     double spacing, double shift) {
  std::vector<double> values(count);
  for (int64_t index = 0; index < count; ++index)
    values[index] = origin + (static_cast<double>(index) + shift) * spacing;
  const Tensor all = from_vector(values, {count});
  return from_local(mesh.is_member() ? all.to(mesh.device()) : all, mesh,
                    std::vector<Placement>(mesh.shape().size(), Replicate()), {count});
}

// Names the dimensions of the fields that lie on the grid, and adds the coordinates of its nodes
// and cells. A field that names its own dimensions, or has too few, does not lie on it.
void add_grid_to_dataset(const SeriesTarget& target, std::vector<NamedArray>& fields,
                         std::vector<NamedArray>& coordinates) {
  const SeriesOptions& options = target.options;
  const int ndim = grid_ndim(options, fields);
  const auto is_on_grid = [&](const NamedArray& field) {
    return field.dimensions.empty() && field.values.ndim() >= ndim;
  };
  std::vector<NamedArray> on_grid;
  std::ranges::copy_if(fields, std::back_inserter(on_grid), is_on_grid);
  const SeriesGrid grid = grid_of_fields(options, ndim, on_grid);
  const bool has_nodes = std::ranges::any_of(
      on_grid, [&](const NamedArray& field) { return !is_cell_field(options, field.name); });
  const bool has_positions = !options.origin.empty() || !options.spacing.empty();
  std::map<std::string, int64_t> components;
  for (NamedArray& field : fields) {
    if (!is_on_grid(field)) continue;
    const bool is_cell = is_cell_field(options, field.name);
    for (int dim = 0; dim < field.values.ndim(); ++dim) {
      const int64_t length = field.values.shape()[dim];
      std::string name = dim < std::ssize(options.dimensions) ? options.dimensions[dim]
                                                              : default_dimension_name(dim);
      if (dim < ndim && is_cell && has_nodes) name += "_cell";
      if (dim >= ndim && components.try_emplace(name, length).first->second != length)
        name += "_" + std::to_string(length);
      field.dimensions.push_back(name);
      const auto is_named_so = [&](const NamedArray& array) { return array.name == name; };
      if (dim >= ndim || !has_positions || std::ranges::any_of(coordinates, is_named_so)) continue;
      coordinates.push_back({name, evenly_spaced_coordinate(target.mesh, length, grid.origin[dim],
                                                            grid.spacing[dim], is_cell ? 0.5 : 0)});
    }
  }
}

class ZarrSeriesStore final : public SeriesStore {
 public:
  explicit ZarrSeriesStore(const SeriesTarget& target) : target_(target) {}

  void check_path() const override { check_series_replaceable(target_.path); }

  Contents read() override {
    if (!has_content(target_.path)) return {};
    group_ = parse_consolidated(Folder(target_.path).text("zarr.json").value_or(""))
                 .value_or(ConsolidatedGroup{});
    for (const auto& [key, text] : group_.members) {
      StoredEntry entry = parse_zarr3(text).entry;
      entry.name = key;
      if (member_key(key) == key && !entry.dimension_names.empty() &&
          entry.dimension_names[0] == kSeriesTime)
        growing_[key] = entry;
    }
    const auto time = growing_.find(kSeriesTime);
    if (time == growing_.end() || time->second.dtype != DType::kFloat64 ||
        time->second.chunks != Shape{kTimesPerChunk} || time->second.shape[0] > kMaxSeriesSteps)
      fail_io("is a damaged series, with no readable times; remove it, or choose another name");
    // Resuming writes each array's metadata anew, and drops its later chunks.
    for (const auto& [key, entry] : growing_) {
      refresh_path(path_of(key, "zarr.json"));
      const std::optional<std::string> own = Folder().text(path_of(key, "zarr.json"));
      if (!own || !parse_zarr3(*own).is_ours)
        fail_io("has an array %s that another program has changed; choose another name",
                in_quotes(key));
    }
    const Shape& shape = time->second.shape;
    std::vector<double> times(shape[0]);
    refresh_path(path_of(kSeriesTime, written_chunk_key({0})));
    const std::unique_ptr<StoreNode> stored = open_stored(target_.path, kSeriesTime);
    if (stored->entry().dtype != DType::kFloat64 || stored->entry().shape.size() != 1 ||
        stored->entry().shape[0] < shape[0])
      fail_io("is a damaged series, which lacks some times; remove it, or choose another name");
    stored->read(whole(shape), compact_region(times.data(), DType::kFloat64, shape));
    return {times, group_.step_description};
  }

  void plan(int64_t step, const std::vector<NamedArray>& fields) override {
    if (step == kMaxSeriesSteps)
      fail_argument("cannot have more than %d steps; start another series", kMaxSeriesSteps);
    if (step == 0) plan_new_series(fields);
    field_writers_.clear();
    for (const NamedArray& field : fields) {
      const auto found = growing_.find(member_key(field.name));
      if (found == growing_.end() || without_dim(found->second.shape, 0) != field.values.shape() ||
          found->second.dtype != field.values.dtype() || found->second.chunks[0] != 1)
        fail_io("is a damaged series, with no array that suits %s; start another",
                in_quotes(field.name));
      field_writers_.push_back(std::make_shared<ArrayWriter>(
          writer_of(found->second, step + 1, step == 0 ? kStagedKey : "")));
    }
  }

  void truncate(std::span<const double> times) override {
    const int64_t steps = std::ssize(times);
    // The first step is built in the staging folder, so an earlier series stays until it is
    // committed.
    if (steps == 0) return clear_staging();
    const auto restore = [&](const std::string& path, const std::string& text) {
      if (Folder().text(path) != text) replace_series_file(target_, path, text);
    };
    resize_group(steps);
    restore(joined_key(target_.path, "zarr.json"), format_consolidated(group_));
    for (const auto& [key, entry] : growing_) {
      restore(path_of(key, "zarr.json"), group_.members.at(key));
      for (const std::string& path :
           numbered_paths_from(path_of(key, "c"), ceil_div(steps, entry.chunks[0])))
        std::filesystem::remove_all(path);
    }
  }

  void write(int64_t step, const std::vector<NamedArray>& fields,
             absl::FunctionRef<void(Task)> submit) override {
    const auto folder = std::make_shared<Folder>();
    submit([this, step, folder] {
      const std::string path = step == 0 ? staging_path(target_.path) : target_.path;
      refresh_path(step == 0 ? joined_key(path, kStagedKey) : path);
      // The first rank may have removed the folders of dropped steps, which this host has cached.
      for (const auto& [key, entry] : growing_) refresh_path(path_of(key, "c/0"));
      *folder = Folder(path);
    });
    const auto submit_chunks = [&](const std::shared_ptr<ArrayWriter>& writer,
                                   std::vector<Chunk> chunks) {
      submit([folder, writer, own = std::move(chunks)] { writer->write(*folder, own); });
    };
    for (size_t index = 0; index < fields.size(); ++index) {
      const std::shared_ptr<ArrayWriter>& writer = field_writers_[index];
      const ChunkGrid grid = {fields[index].values.shape(), without_dim(writer->grid().chunks, 0)};
      gather_chunks("append", without_partial(fields[index].values), grid,
                    [&](std::vector<Chunk> chunks) {
                      for (auto& [chunk_index, values] : chunks) {
                        const Shape shape = with_dim(values.shape(), 0, 1);
                        chunk_index = with_dim(chunk_index, 0, step);
                        values = values.restrided(values.dtype(), shape, compact_strides(shape),
                                                  values.storage_offset());
                      }
                      submit_chunks(writer, std::move(chunks));
                    });
    }
    if (step > 0) return;
    for (const auto& coordinate : coordinates_) {
      gather_chunks(
          "append", without_partial(coordinate.values), coordinate.writer->grid(),
          [&](std::vector<Chunk> chunks) { submit_chunks(coordinate.writer, std::move(chunks)); });
    }
  }

  void commit(std::span<const double> times, const std::string& step_description) override {
    const int64_t steps = std::ssize(times);
    const int64_t chunk = (steps - 1) / kTimesPerChunk;
    std::vector<double> last(kTimesPerChunk);
    std::ranges::copy(times.subspan(chunk * kTimesPerChunk), last.begin());
    const std::vector<std::byte> packed = packed_chunk(std::as_bytes(std::span(last)), 0);
    const std::string times_key = joined_key(kSeriesTime, written_chunk_key({chunk}));
    group_.step_description = step_description;
    resize_group(steps);
    const std::string group_text = format_consolidated(group_);
    if (steps > 1) {
      replace_series_file(target_, joined_key(target_.path, times_key), packed);
      for (const auto& [key, entry] : growing_)
        replace_series_file(target_, path_of(key, "zarr.json"), group_.members.at(key));
      return replace_series_file(target_, joined_key(target_.path, "zarr.json"), group_text);
    }
    const Folder staging(staging_path(target_.path));
    staging.write(joined_key(kStagedKey, times_key), packed);
    for (const auto& [key, text] : group_.members)
      staging.write(joined_key(joined_key(kStagedKey, key), "zarr.json"), text);
    staging.write(joined_key(kStagedKey, "zarr.json"), group_text);
    // Files may have been put there since the series was opened.
    check_path();
    target_.staging->publish();
    clear_staging();
  }

 private:
  struct PlannedCoordinate {
    ShardTensor values;
    std::shared_ptr<ArrayWriter> writer;
  };

  std::string path_of(const std::string& array, const std::string& key) const {
    return joined_key(joined_key(target_.path, array), key);
  }

  // A resumed array stays compressed, or not, whatever the options now say.
  ArrayWriter writer_of(StoredEntry entry, int64_t steps, const std::string& prefix) const {
    const bool is_compressed = entry.format.find("zstd") != std::string::npos;
    const int level = target_.options.zstd_level;
    entry.shape[0] = steps;
    return {Format::kZarr,
            joined_key(prefix, entry.name),
            entry,
            {entry.chunks, !is_compressed ? 0
                           : level != 0   ? level
                                          : 1}};
  }

  void resize_group(int64_t steps) {
    for (const auto& [key, entry] : growing_)
      group_.members[key] = writer_of(entry, steps, "").metadata();
  }

  // Publishing leaves the series that it has replaced under one of these names.
  void clear_staging() const {
    const std::string folder = staging_path(target_.path);
    std::filesystem::remove_all(joined_key(folder, kStagedKey));
    // On NFS this fails while a reader has a file open. `Staging` tries again at the end.
    std::error_code ignored;
    if (has_content(target_.path)) std::filesystem::remove_all(joined_key(folder, "old"), ignored);
  }

  void plan_new_series(std::vector<NamedArray> fields) {
    const SeriesOptions& given = target_.options;
    if (std::ranges::count(given.dimensions, kSeriesTime) != 0) fail_given_time();
    WriteOptions options = {
        given.chunks, given.zstd_level, given.dimensions, {}, given.coordinates};
    if (has_grid_geometry(given)) add_grid_to_dataset(target_, fields, options.coordinates);
    const std::vector<NamedArray> all = joined_arrays(fields, options.coordinates);
    check_named_arrays(all, target_.mesh);
    const std::vector<StoredEntry> entries = dataset_entries(fields, options);

    group_ = {.attributes = format_attributes(given.attributes), .written_by = kWrittenBySeries};
    coordinates_.clear();
    growing_.clear();
    for (size_t index = 0; index < entries.size(); ++index) {
      StoredEntry entry = entries[index];
      if (entry.name == kSeriesTime || std::ranges::count(entry.dimension_names, kSeriesTime) != 0)
        fail_given_time();
      const auto writer =
          std::make_shared<ArrayWriter>(Format::kZarr, joined_key(kStagedKey, entry.name), entry,
                                        WriteOptions{entry.chunks, given.zstd_level});
      if (index >= fields.size()) {
        coordinates_.push_back({all[index].values, writer});
        group_.members[entry.name] = writer->metadata();
        continue;
      }
      entry.format = given.zstd_level != 0 ? "zstd" : "";
      entry.shape = with_dim(entry.shape, 0, 0);
      entry.chunks = with_dim(writer->grid().chunks, 0, 1);
      entry.dimension_names.insert(entry.dimension_names.begin(), kSeriesTime);
      growing_[entry.name] = entry;
    }
    growing_[kSeriesTime] = {.name = kSeriesTime,
                             .is_array = true,
                             .attributes = format_attributes(given.time_attributes),
                             .shape = {0},
                             .dtype = DType::kFloat64,
                             .chunks = {kTimesPerChunk},
                             .dimension_names = {kSeriesTime}};
    resize_group(1);
    // This throws now if the metadata is too large.
    format_consolidated(group_);
  }

  const SeriesTarget& target_;
  ConsolidatedGroup group_;
  // These are the fields and the times, by key. Their first extents are not kept up to date.
  std::map<std::string, StoredEntry> growing_;
  // These are in the order of the planned step's fields.
  std::vector<std::shared_ptr<ArrayWriter>> field_writers_;
  std::vector<PlannedCoordinate> coordinates_;
};

}  // namespace

std::unique_ptr<SeriesStore> zarr_series_store(const SeriesTarget& target) {
  return std::make_unique<ZarrSeriesStore>(target);
}

}  // namespace shardtensor::internal
