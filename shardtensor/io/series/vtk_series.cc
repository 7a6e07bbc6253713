// A series for ParaView is a collection NAME.pvd, beside a folder NAME_vtk that has a folder for
// each step. A step is committed by adding it to the collection, once all its files are on the
// disk.

#include <algorithm>
#include <filesystem>

#include "shardtensor/collectives/metadata.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/named_arrays.h"
#include "shardtensor/io/series/series_store.h"
#include "shardtensor/io/series/vtk_collection.h"
#include "shardtensor/io/series/vtk_step.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kVtkDescriptionKey = "fields.txt";

void remove_vtk_step_files(const std::string& folder) {
  for (const std::string& name : Folder(folder).names_in("")) {
    if (VtkStep::is_step_file(name) || name == kVtkDescriptionKey)
      std::filesystem::remove(joined_key(folder, name));
  }
}

// The step's folder stays if the user has put other files there.
void remove_vtk_step(const std::string& folder) {
  if (!Folder().has_folder(folder)) return;
  remove_vtk_step_files(folder);
  std::error_code ignored;
  std::filesystem::remove(folder, ignored);
}

class VtkSeriesStore final : public SeriesStore {
 public:
  explicit VtkSeriesStore(const SeriesTarget& target)
      : target_(target),
        parent_(std::filesystem::path(target.path).parent_path()),
        folder_name_(member_key(std::filesystem::path(target.path).stem()) + "_vtk"),
        folder_(joined_key(parent_, folder_name_)),
        collection_(folder_name_, VtkStep::summary_name(target.options)) {
    check_written_name("a folder", folder_name_);
    if (!target.options.coordinates.empty())
      fail_argument(
          "cannot have coordinates, since its grid is uniform; give an origin and a spacing");
    if (std::ranges::any_of(target.options.spacing, [](double spacing) { return spacing < 0; }))
      fail_argument("cannot have a negative spacing; flip the fields along that dimension");
  }

  void check_path() const override {
    if (std::filesystem::exists(target_.path)) {
      stored_times();
    } else if (has_content(folder_) && !target_.options.overwrite) {
      // The collection may have been renamed, and still need these files.
      fail_io("needs the folder %s, which has files already; remove that, or choose another name",
              in_quotes(folder_));
    }
  }

  Contents read() override {
    if (!std::filesystem::exists(target_.path)) return {};
    Contents contents = {stored_times()};
    if (contents.times.empty()) return contents;
    refresh_path(description_path());
    const std::optional<std::string> description = Folder().text(description_path());
    if (!description)
      fail_io("is missing its file %s; restore that, or remove the series",
              in_quotes(description_path()));
    contents.step_description = *description;
    return contents;
  }

  void plan(int64_t step, const std::vector<NamedArray>& fields) override {
    if (step == VtkCollection::kMaxSteps)
      fail_argument("cannot have more than %d steps; start another series",
                    VtkCollection::kMaxSteps);
    step_.emplace(target_, fields);
  }

  void truncate(std::span<const double> times) override {
    remove_vtk_step(joined_key(folder_, kStagedKey));
    // The first step is written under another name, so an earlier series stays until that step is
    // complete.
    if (times.empty() && std::filesystem::exists(target_.path)) return;
    list_only(times);
    remove_steps_from(std::ssize(times));
  }

  void write(int64_t step, const std::vector<NamedArray>& fields,
             absl::FunctionRef<void(Task)> submit) override {
    const std::string name = step == 0 ? kStagedKey : VtkCollection::step_name(step);
    step_->write(fields, parent_, joined_key(folder_name_, name), submit);
  }

  void commit(std::span<const double> times, const std::string& step_description) override {
    const int64_t step = std::ssize(times) - 1;
    if (step == 0) move_first_step_in(step_description);
    list_last_step(times);
    if (step > 0) return;
    // If this fails, the next step finds files in its way, and fails in turn.
    error_from([&] {
      remove_vtk_step(joined_key(folder_, kStagedKey));
      remove_steps_from(1);
    });
  }

 private:
  std::string description_path() const { return joined_key(folder_, kVtkDescriptionKey); }

  void list_last_step(std::span<const double> times) const {
    const int64_t step = std::ssize(times) - 1;
    if (!collection_.has_slot(static_cast<int64_t>(std::filesystem::file_size(target_.path)), step))
      return replace_series_file(target_, target_.path, collection_.format(times));
    const FileDescriptor file = Folder().open_to_write(target_.path);
    const std::string slot = collection_.slot(step, times.back());
    write_or_fail(file, collection_.offset_of(step), std::as_bytes(std::span(slot)));
    sync_or_fail(file);
  }

  void list_only(std::span<const double> times) const {
    // A step that failed before its commit has not changed the collection. Leaving that alone needs
    // no space on a full disk.
    const std::unique_ptr<ByteSource> file = Folder().open(target_.path);
    const std::optional<std::vector<double>> stored =
        file != nullptr ? collection_.parse(*file) : std::nullopt;
    if (!stored || !std::ranges::equal(*stored, times))
      replace_series_file(target_, target_.path, collection_.format(times));
  }

  void remove_steps_from(int64_t first) const {
    for (const std::string& step : numbered_paths_from(folder_, first)) remove_vtk_step(step);
  }

  // The collection lists no step while the files move, so it never shows a mix of two series. All
  // that needs space on the disk comes before that.
  void move_first_step_in(const std::string& description) const {
    const std::string staged = joined_key(folder_, kStagedKey);
    const std::string first = joined_key(folder_, VtkCollection::step_name(0));
    refresh_path(joined_key(staged, VtkStep::summary_name(target_.options)));
    replace_series_file(target_, joined_key(staged, kVtkDescriptionKey), description);
    std::filesystem::create_directory(first);
    list_only({});
    remove_vtk_step_files(first);
    for (const std::string& name : Folder(staged).names_in("")) {
      if (VtkStep::is_step_file(name))
        std::filesystem::rename(joined_key(staged, name), joined_key(first, name));
    }
    std::filesystem::rename(joined_key(staged, kVtkDescriptionKey), description_path());
    for (const std::string& folder : {first, folder_}) Folder(folder).sync();
  }

  // The series may be of the other kind, which is an error only once a step is added to it.
  std::vector<double> stored_times() const {
    const std::unique_ptr<ByteSource> file = Folder().open(target_.path);
    for (const char* summary : {"step.pvti", "step.pvtp"}) {
      if (file == nullptr) break;
      if (auto times = VtkCollection(folder_name_, summary).parse(*file)) return std::move(*times);
    }
    fail_io(
        "exists, and is not a series, or it has been renamed or changed; remove it, or choose "
        "another name");
  }

  const SeriesTarget& target_;
  std::string parent_;
  std::string folder_name_;
  std::string folder_;
  VtkCollection collection_;
  std::optional<VtkStep> step_;
};

}  // namespace

std::unique_ptr<SeriesStore> vtk_series_store(const SeriesTarget& target) {
  return std::make_unique<VtkSeriesStore>(target);
}

}  // namespace shardtensor::internal
