#pragma once

#include <absl/functional/function_ref.h>

#include <functional>
#include <memory>
#include <span>

#include "shardtensor/io/series.h"
#include "shardtensor/io/staging.h"

namespace shardtensor::internal {

struct SeriesTarget {
  /// This path is absolute, and has no links.
  std::string path;
  DeviceMesh mesh;
  SeriesOptions options;
  /// Only the first rank has this. It holds the lock for as long as the series is open.
  std::unique_ptr<Staging> staging = {};
};

/// The files of a series in one format. The rules that all formats share are in `OpenSeries`, which
/// calls these functions in the order in which they are declared. Only `write` communicates.
class SeriesStore {
 public:
  struct Contents {
    std::vector<double> times = {};
    /// This is the text that was given to `commit`.
    std::string step_description = {};
  };
  /// A task writes values that it owns. A step's tasks run in order, perhaps on another thread.
  using Task = std::function<void()>;

  virtual ~SeriesStore() = default;

  /// Throws unless the path is free or has a series. Only the first rank calls this.
  virtual void check_path() const = 0;
  /// Returns what has been committed, which is nothing if the path is free.
  virtual Contents read() = 0;

  /// Throws if the fields do not suit the format. It touches no file.
  virtual void plan(int64_t step, const std::vector<NamedArray>& fields) = 0;
  /// Leaves only the first steps, which have these times, and removes what a killed or failed step
  /// has left. If there are no times, an earlier series stays until `commit`. Only the first rank
  /// calls this.
  virtual void truncate(std::span<const double> times) = 0;
  /// Copies this rank's share of the planned step, and passes the work of writing it to `submit`.
  virtual void write(int64_t step, const std::vector<NamedArray>& fields,
                     absl::FunctionRef<void(Task)> submit) = 0;
  /// Makes the step at the last of `times` visible, once all ranks' tasks have succeeded. Only the
  /// first rank calls this.
  virtual void commit(std::span<const double> times, const std::string& step_description) = 0;
};

/// The target has to outlive the store.
std::unique_ptr<SeriesStore> zarr_series_store(const SeriesTarget& target);
std::unique_ptr<SeriesStore> vtk_series_store(const SeriesTarget& target);

/// Puts `bytes` at `path` by one rename from the target's staging folder, and syncs them.
void replace_series_file(const SeriesTarget& target, const std::string& path,
                         std::span<const std::byte> bytes);
inline void replace_series_file(const SeriesTarget& target, const std::string& path,
                                const std::string& text) {
  replace_series_file(target, path, std::as_bytes(std::span(text)));
}

/// Returns the paths in `folder` whose names are numbers from `first` on.
std::vector<std::string> numbered_paths_from(const std::string& folder, int64_t first);

}  // namespace shardtensor::internal
