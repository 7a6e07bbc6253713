#pragma once

// A sample is planned by its format, read on any thread, and finished on the program's own.

#include <atomic>

#include "shardtensor/io/data/fields.h"
#include "shardtensor/io/data/readers.h"

namespace shardtensor::internal {

/// A name for each map on the way, and the field's own.
using FieldPath = std::vector<std::string>;

struct SamplePlan {
  /// Null for a map, which so is there even if it is empty.
  std::map<FieldPath, Field> fields;
  nn::Map metadata;
};

class SampleSource {
 public:
  virtual ~SampleSource() = default;

  virtual int64_t size() const = 0;
  /// The file that errors name.
  virtual std::string path_of(int64_t index) const = 0;
  /// Thread-safe.
  virtual SamplePlan plan(int64_t index, Draws& draws) const = 0;
  virtual void close() {}
};

/// This rank's parts of a sample, on the host.
struct HostSample {
  struct Part {
    FieldPath path;
    /// Undefined for a map.
    Tensor values = {};
    std::optional<ShardSpec> spec = {};
  };

  /// With its plain tensors on `device`, and sharded ones on their mesh's. It does not wait for a
  /// GPU.
  data::Sample finished(Device device) const;

  std::vector<Part> parts;
  nn::Map metadata;
};

struct ReaderState {
  /// Does not communicate. `index` is within the size.
  HostSample read(int64_t index, Draws draws, Device pin_for) const;

  const char* name;
  std::unique_ptr<SampleSource> source;
  data::ReaderOptions options;
  std::atomic<int64_t> epoch = 0;
};

/// Names `path` in the errors of `open`. With a mesh it is collective.
data::Reader make_reader(const char* name, const std::string& path,
                         const data::ReaderOptions& options,
                         absl::FunctionRef<std::unique_ptr<SampleSource>()> open);

/// The paths below `folder` that match, sorted as text. Hidden ones match only a dot. Throws if
/// there are none.
std::vector<std::string> paths_matching(const std::string& folder, const std::string& pattern);

/// "source_file" and "source_filename".
nn::Map file_metadata(const std::string& path);

}  // namespace shardtensor::internal
