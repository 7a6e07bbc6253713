#pragma once

// A sample is made in three steps. Its format plans which fields it has, any thread reads those
// into host memory, and the program's own thread turns them into a `Sample`.

#include <atomic>

#include "shardtensor/io/data/fields.h"
#include "shardtensor/io/data/readers.h"

namespace shardtensor::internal {

/// A field's path has the name of each map around the field, and then the field's own name.
using FieldPath = std::vector<std::string>;

struct SamplePlan {
  /// A map has a null entry of its own, so that it appears in the sample even if it is empty.
  std::map<FieldPath, Field> fields;
  nn::Map metadata;
  /// These are the names of the members that are not among the fields, since no tensor can hold
  /// them.
  std::vector<std::string> left_out = {};
};

/// The part of a reader that depends on the format.
class SampleSource {
 public:
  virtual ~SampleSource() = default;

  virtual int64_t size() const = 0;
  /// Returns the path that error messages give for a sample.
  virtual std::string path_of(int64_t index) const = 0;
  /// Lists the fields and metadata of a sample. Several threads may call this at once.
  virtual SamplePlan plan(int64_t index, SampleRng& rng) const = 0;
  virtual void close() {}
};

/// This rank's shards of a sample's fields, in host memory.
struct HostSample {
  struct Part {
    FieldPath path;
    /// The tensor is undefined if the part is a map.
    Tensor values = {};
    std::optional<ShardSpec> spec = {};
    uint64_t lineage = 0;
  };

  /// Builds the sample, with its plain tensors on `device` and its sharded ones on their mesh's
  /// device. It does not wait for a GPU.
  data::Sample to_sample(Device device) const;

  std::vector<Part> parts;
  nn::Map metadata;
};

struct ReaderState {
  /// Reads this rank's parts of a sample, without communicating. `index` has to be below the
  /// source's size.
  HostSample read(int64_t index, SampleRng rng, Device pin_for) const;

  const char* name;
  std::unique_ptr<SampleSource> source;
  data::ReaderOptions options;
  /// This is a hash of the path and the seed, on which the ranks of a mesh have agreed.
  uint64_t lineage = 0;
  std::atomic<int64_t> epoch = 0;
};

/// Makes a reader from the source that `open` returns, and names `path` in the errors of `open`. It
/// is collective if the options have a mesh.
data::Reader make_reader(const char* name, const std::string& path,
                         const data::ReaderOptions& options,
                         absl::FunctionRef<std::unique_ptr<SampleSource>()> open);

/// Returns the paths below `folder` that match `pattern`, sorted as text, and throws if there are
/// none. A hidden name matches only a pattern that starts with a dot.
std::vector<std::string> paths_matching(const std::string& folder, const std::string& pattern);

/// Returns the metadata "source_file" and "source_filename" of the sample at `path`.
nn::Map file_metadata(const std::string& path);

}  // namespace shardtensor::internal
