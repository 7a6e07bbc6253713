#include "shardtensor/io/series/open_series.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <set>

#include "shardtensor/base/optional_parts.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/trace/traced_call.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/named_arrays.h"
#include "shardtensor/io/replacement.h"
#include "shardtensor/io/series/series_grid.h"
#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor {
namespace internal {
namespace {

// A resumed run may compute its time in another way, which changes the last bits.
bool is_same_series_time(double a, double b) {
  return std::abs(a - b) <= 1e-12 * std::min(std::abs(a), std::abs(b));
}

std::string exact_numbers_text(const std::vector<double>& numbers) {
  return absl::StrJoin(numbers, ", ", [](std::string* text, double number) {
    absl::StrAppendFormat(text, "%.17g", number);
  });
}

// Lists the lines of `description` that `other` lacks.
std::string description_lines_beyond(const std::string& description, const std::string& other) {
  const std::set<std::string> shared = absl::StrSplit(other, '\n');
  std::vector<std::string> lines = absl::StrSplit(description, '\n');
  std::erase_if(lines, [&](const std::string& line) { return shared.contains(line); });
  return lines.empty() ? "nothing like that" : absl::StrJoin(lines, " and ");
}

}  // namespace

OpenSeries::OpenSeries(const DeviceMesh& mesh, std::string path, const SeriesOptions& options)
    : BackgroundWork("append"), given_path_(std::move(path)), target_{"", mesh, options} {
  const TracedCall call(mesh.world(), "SeriesWriter", mesh);
  CollectiveIo ranks("SeriesWriter", mesh.state().require_metadata_group("SeriesWriter"),
                     subject_of("SeriesWriter", given_path_));
  ranks.require_same(absl::StrFormat(
      "%s in chunks of %s at level %d%s%s%s%s", given_path_, to_string(options.chunks),
      options.zstd_level,
      options.resume_after ? absl::StrFormat(", resumed after %.17g", *options.resume_after) : "",
      options.overwrite ? ", overwritten" : "", options.background ? ", in the background" : "",
      describe_layouts(options.coordinates)));
  ranks.agree([&] {
    check_series_options(options, mesh);
    choose_format();
  });
  ranks.require_same_lineages(tensors_by_name(options.coordinates));
  ranks.agree([&] {
    if (!ranks.is_first()) return;
    check_not_mounted(target_.path);
    target_.staging = std::make_unique<Staging>(target_.path);
    store_->check_path();
  });
  ranks.agree([&] {
    refresh_path(target_.path);
    if (!options.overwrite) keep_steps(store_->read());
  });
  ranks.require_same(absl::StrFormat("%d steps in %s", times_.size(), given_path_));
}

OpenSeries::~OpenSeries() { mark_finished(); }

void OpenSeries::choose_format() {
  const std::filesystem::path name = given_path_.substr(0, given_path_.find_last_not_of('/') + 1);
  is_vtk_ = name.extension() == ".pvd";
  if (!is_vtk_ && name.extension() != ".zarr")
    fail_argument("has no ending of a series; use .zarr for xarray, or .pvd for ParaView");
  if (!is_vtk_) require_part("would be Zarr", OptionalPart::kZarr);
  refresh_path(name);
  target_.path = replaced_path(name);
  store_ = is_vtk_ ? vtk_series_store(target_) : zarr_series_store(target_);
}

void OpenSeries::keep_steps(SeriesStore::Contents contents) {
  times_ = std::move(contents.times);
  step_description_ = std::move(contents.step_description);
  if (times_.empty()) return;
  const std::optional<double> last = target_.options.resume_after;
  if (!last) {
    fail_io(
        "already has %d steps, from time %g to %g; remove it or choose another name, or have the "
        "program pass resume_after or overwrite",
        times_.size(), times_.front(), times_.back());
  }
  while (!times_.empty() && times_.back() > *last && !is_same_series_time(times_.back(), *last))
    times_.pop_back();
}

// The files keep this text, so changing its form would keep older series from being resumed.
std::string OpenSeries::describe_step(const std::vector<NamedArray>& fields) const {
  const SeriesOptions& options = target_.options;
  const std::map<std::string, ShardTensor> tensors = tensors_by_name(fields);
  std::vector<std::string> names = options.cell_fields;
  if (!options.positions.empty()) names.push_back(options.positions);
  for (const std::string& name : names) {
    if (!tensors.contains(name))
      fail_argument("lacks the field %s, which its options name; append it", in_quotes(name));
  }
  std::vector<std::string> lines;
  for (const auto& [name, tensor] : tensors) {
    std::vector<std::string> extents;
    for (const int64_t extent : tensor.shape()) extents.push_back(std::to_string(extent));
    if (is_vtk_ && !options.positions.empty() && !extents.empty()) extents[0] = "count";
    lines.push_back(absl::StrFormat("%s as %s [%s]%s%s", in_quotes(name), to_string(tensor.dtype()),
                                    absl::StrJoin(extents, ", "),
                                    is_cell_field(options, name) ? " on the cells" : "",
                                    name == options.positions ? " for the positions" : ""));
  }
  if (!options.dimensions.empty())
    lines.push_back("the dimensions " + quoted_list(options.dimensions));
  if (!options.origin.empty()) lines.push_back("the origin " + exact_numbers_text(options.origin));
  if (!options.spacing.empty())
    lines.push_back("the spacing " + exact_numbers_text(options.spacing));
  // The times of all steps share these, so other ones would give later steps the wrong dates.
  for (const char* name : {"units", "calendar"}) {
    if (const auto found = options.time_attributes.find(name);
        found != options.time_attributes.end())
      lines.push_back(absl::StrFormat("times of the %s %s", name, in_quotes(found->second.text())));
  }
  return absl::StrJoin(lines, "\n");
}

void OpenSeries::check_step(const Step& step) const {
  if (times_.empty() || step.description == step_description_) return;
  fail_argument(
      "cannot have %s, where its earlier steps have %s; keep every step alike, or start another "
      "series",
      description_lines_beyond(step.description, step_description_),
      description_lines_beyond(step_description_, step.description));
}

void OpenSeries::append(double time, const std::vector<NamedArray>& fields) {
  finish();
  const TracedCall call(target_.mesh.world(), "append", target_.mesh);
  auto step = std::make_unique<Step>(
      Step{time, "",
           CollectiveIo(
               "append", target_.mesh.state().require_metadata_group("append"),
               absl::StrFormat("%s, at time %.15g,", subject_of("append", given_path_), time))});
  CollectiveIo& ranks = step->ranks;
  const int64_t number = std::ssize(times_);
  const bool is_kept_already = !has_appended_ && number > 0 &&
                               is_same_series_time(time, times_.back()) &&
                               is_same_series_time(time, target_.options.resume_after.value());
  ranks.agree([&] {
    if (fields.empty()) fail_argument("would have no fields; give at least one");
    check_named_arrays(fields, target_.mesh);
    step->description = describe_step(fields);
    check_step(*step);
    if (!std::isfinite(time)) fail_argument("cannot have that time; give a finite one");
    if (number > 0 && time <= times_.back() && !is_kept_already)
      fail_argument("already has a step at time %.15g; append a later one", times_.back());
    store_->plan(number, fields);
  });
  ranks.require_same(absl::StrFormat("%s at time %.17g\n%s%s", given_path_, time, step->description,
                                     describe_layouts(fields)));
  ranks.require_same_lineages(tensors_by_name(fields));
  if (is_kept_already) {
    has_appended_ = true;
    return;
  }
  if (needs_truncation_) {
    ranks.agree([&] {
      if (ranks.is_first()) store_->truncate(times_);
    });
  }
  needs_truncation_ = has_appended_ = true;

  if (!target_.options.background) {
    store_->write(number, fields, [&](const SeriesStore::Task& task) { ranks.attempt(task); });
    return commit(*step);
  }
  std::vector<SeriesStore::Task> tasks;
  store_->write(number, fields, [&](SeriesStore::Task task) { tasks.push_back(std::move(task)); });
  step->writing = start([&ranks, all = std::move(tasks)]() mutable {
    for (SeriesStore::Task& task : all) ranks.attempt(std::exchange(task, nullptr));
  });
  in_background_ = std::move(step);
}

void OpenSeries::finish() {
  if (in_background_ == nullptr) return;
  const TracedCall call(target_.mesh.world(), "append", target_.mesh);
  mark_finished();
  const std::unique_ptr<Step> step = std::move(in_background_);
  step->writing.get();
  commit(*step);
}

void OpenSeries::commit(Step& step) {
  times_.push_back(step.time);
  try {
    step.ranks.agree();
    step.ranks.agree([&] {
      if (step.ranks.is_first()) store_->commit(times_, step.description);
    });
  } catch (const Error& error) {
    times_.pop_back();
    // This frees what the step took of a full disk. If it fails, the next step tries again.
    if (step.ranks.is_first() && error.code() == ErrorCode::kIo)
      error_from([&] { store_->truncate(times_); });
    throw;
  }
  step_description_ = step.description;
  needs_truncation_ = false;
}

}  // namespace internal

SeriesWriter::SeriesWriter(const DeviceMesh& mesh, const std::string& path,
                           const SeriesOptions& options)
    : open_(std::make_unique<internal::OpenSeries>(mesh, path, options)) {}

SeriesWriter::SeriesWriter(SeriesWriter&&) noexcept = default;

SeriesWriter::~SeriesWriter() noexcept(false) {
  if (open_ == nullptr) return;
  if (open_->is_inherited()) {
    [[maybe_unused]] const internal::OpenSeries* const parents = open_.release();
  } else if (!open_->is_unwinding()) {
    open_->finish();
  }
}

internal::OpenSeries& SeriesWriter::open() const {
  if (open_ == nullptr)
    internal::fail_argument("SeriesWriter: it has been moved from; use the new one");
  return *open_;
}

void SeriesWriter::append(double time, const std::vector<NamedArray>& fields) {
  open().append(time, fields);
}

void SeriesWriter::wait() { open().finish(); }

const std::vector<double>& SeriesWriter::times() const { return open().times(); }

}  // namespace shardtensor
