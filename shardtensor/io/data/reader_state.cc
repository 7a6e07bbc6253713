#include "shardtensor/io/data/reader_state.h"

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <fnmatch.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "shardtensor/core/tensor_state.h"
#include "shardtensor/io/collective_io.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/chunks.h"
#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor {
namespace internal {
namespace {

namespace fs = std::filesystem;

void find_matches(const fs::path& folder, std::span<const std::string> pattern,
                  std::set<std::string>& found) {
  if (pattern.empty()) {
    found.insert(folder);
    return;
  }
  if (!fs::is_directory(folder)) return;
  if (pattern[0] == "." || pattern[0] == "..")
    return find_matches(folder / pattern[0], pattern.subspan(1), found);
  const bool is_any_depth = pattern[0] == "**";
  if (is_any_depth) find_matches(folder, pattern.subspan(1), found);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (fnmatch(pattern[0].c_str(), entry.path().filename().c_str(), FNM_PERIOD) != 0) continue;
    if (!is_any_depth) {
      find_matches(entry.path(), pattern.subspan(1), found);
    } else if (!entry.is_symlink() && !found.contains(entry.path())) {
      find_matches(entry.path(), pattern, found);
    }
  }
}

// Returns the placements that were given for a field, or else for the nearest map around it, and
// adds the name that matched to `used`. The default is to replicate.
std::vector<Placement> placements_of(FieldPath path, const data::ReaderOptions& options, int axes,
                                     std::set<std::string>& used) {
  for (; !path.empty(); path.pop_back()) {
    const auto found = options.placements.find(absl::StrJoin(path, "/"));
    if (found == options.placements.end()) continue;
    used.insert(found->first);
    return found->second;
  }
  return std::vector<Placement>(axes);
}

// Builds a nested map from the parts at the front of `rest` that lie at `depth` or below, and
// removes them from `rest`. The parts are sorted, so the members of a map follow that map.
nn::Map nested(std::span<const HostSample::Part>& rest, size_t depth, Device device) {
  nn::Map map;
  while (!rest.empty() && rest[0].path.size() > depth) {
    const auto& [path, values, spec, lineage] = rest[0];
    rest = rest.subspan(1);
    if (!values.defined()) {
      map[path[depth]] = nested(rest, depth + 1, device);
      continue;
    }
    const Device target_device = spec ? spec->mesh().device() : device;
    const Tensor local =
        target_device.is_cpu() ? values : values.to(target_device, {.non_blocking = true});
    map[path[depth]] =
        spec ? nn::Value(with_lineage(wrap(*spec, local), lineage)) : nn::Value(local);
  }
  return map;
}

class FunctionSource final : public SampleSource {
 public:
  FunctionSource(int64_t size, std::function<data::Sample(int64_t)> read)
      : size_(size), read_(std::move(read)) {
    if (size < 0 || !read_) fail_argument("needs a function, and a size of 0 or more");
  }

  int64_t size() const override { return size_; }
  std::string path_of(int64_t /*index*/) const override { return "the function"; }

  SamplePlan plan(int64_t index, SampleRng& /*rng*/) const override {
    const data::Sample sample = read_(index);
    SamplePlan plan = {{}, sample.metadata};
    add(plan, {}, sample.fields);
    return plan;
  }

 private:
  static void add(SamplePlan& plan, FieldPath path, const nn::Map& fields) {
    path.emplace_back();
    for (const auto& [name, value] : fields) {
      path.back() = name;
      const bool is_map = value.kind() == nn::Value::Kind::kMap;
      plan.fields[path] =
          is_map ? nullptr
                 : field_of(value.plain().device().is_cpu() ? value.plain()
                                                            : value.plain().to(Device::cpu()));
      if (is_map) add(plan, path, value.map());
    }
  }

  int64_t size_;
  std::function<data::Sample(int64_t)> read_;
};

}  // namespace

std::vector<std::string> paths_matching(const std::string& folder, const std::string& pattern) {
  if (!fs::is_directory(folder)) fail_io("is not a folder that exists; check the path");
  const std::vector<std::string> parts = absl::StrSplit(pattern, '/', absl::SkipEmpty());
  std::set<std::string> found;
  find_matches(folder, parts, found);
  if (found.empty())
    fail_io("has nothing that matches %s; check the path and the pattern", in_quotes(pattern));
  return {found.begin(), found.end()};
}

nn::Map file_metadata(const std::string& path) {
  return {{"source_file", path},
          {"source_filename",
           fs::path(path.substr(0, path.find_last_not_of('/') + 1)).filename().string()}};
}

data::Sample HostSample::to_sample(Device device) const {
  std::span<const Part> rest = parts;
  return {nested(rest, 0, device), metadata};
}

HostSample ReaderState::read(int64_t index, SampleRng rng, Device pin_for) const {
  constexpr int kReadsAtOnce = 4;
  HostSample sample;
  with_error_subject(
      absl::StrFormat("%s: sample %d, %s,", name, index, in_quotes(source->path_of(index))), [&] {
        SamplePlan plan = source->plan(index, rng);
        sample.metadata = std::move(plan.metadata);
        if (!plan.left_out.empty())
          sample.metadata["left_out"] = nn::List(plan.left_out.begin(), plan.left_out.end());
        if (options.include_index) sample.metadata["index"] = index;
        std::set<std::string> used;
        std::vector<std::function<void()>> reads;
        int64_t bytes = 0;
        for (const auto& [path, field] : plan.fields) {
          HostSample::Part& part = sample.parts.emplace_back(HostSample::Part{path});
          const std::vector<Placement> placements =
              placements_of(path, options, options.mesh ? options.mesh->shape().size() : 0, used);
          if (field == nullptr) continue;
          part.lineage = hash_of("sample", lineage, index, path);
          const std::string subject =
              "has a field " + in_quotes(absl::StrJoin(path, "/")) + " that";
          const StoredEntry& entry = field->entry();
          if (options.mesh)
            with_error_subject(subject + " cannot be placed so:",
                               [&] { part.spec.emplace(*options.mesh, entry.shape, placements); });
          const Box box = part.spec ? part.spec->local_box() : whole(entry.shape);
          part.values = Tensor::pinned(box.shape, entry.dtype, pin_for);
          bytes += part.values.storage_bytes();
          reads.emplace_back([subject, box, array = field, to = part.values] {
            with_error_subject(subject, [&] { array->read(box, to.region()); });
          });
        }
        for (const auto& [field, placements] : options.placements) {
          if (!used.contains(field))
            fail_argument("has no field %s to place; check its name", in_quotes(field));
        }
        const int64_t count = std::max<int64_t>(std::ssize(reads), 1);
        for_each_on_threads(
            std::ssize(reads), std::min<int64_t>(bytes / count, 1 << 20),
            [&](int64_t number) { reads[number](); }, kReadsAtOnce);
      });
  return sample;
}

data::Reader make_reader(const char* name, const std::string& path,
                         const data::ReaderOptions& options,
                         absl::FunctionRef<std::unique_ptr<SampleSource>()> open) {
  for (const auto& [field, placements] : options.placements) {
    if (!options.mesh || std::ranges::any_of(placements, &Placement::is_partial))
      fail_argument("%s: the placements of %s need a mesh, and cannot be Partial", name,
                    in_quotes(field));
  }
  const auto state = std::make_shared<ReaderState>();
  state->name = name;
  state->options = options;
  state->lineage = hash_of("Reader", path, options.raw, options.seed);
  const auto set_source = [&] { state->source = open(); };
  if (options.mesh) {
    CollectiveIo ranks(name, options.mesh->state().require_metadata_group(name),
                       subject_of(name, path));
    ranks.agree(set_source);
    ranks.require_same(absl::StrFormat("%s: %d%s samples and the seed %d", path,
                                       state->source->size(), options.raw ? " raw" : "",
                                       options.seed));
  } else {
    with_error_subject(subject_of(name, path), set_source);
  }
  return data::Reader(state);
}

}  // namespace internal

namespace data {

using namespace internal;

const nn::Value& Sample::operator[](const std::string& field) const {
  const auto found = fields.find(field);
  if (found == fields.end()) {
    std::vector<std::string> names;
    for (const auto& [name, value] : fields) names.push_back(name);
    fail_argument("Sample: there is no field %s, but %s; name one of those", in_quotes(field),
                  quoted_list(names));
  }
  return found->second;
}

int64_t Reader::size() const { return state_->source->size(); }

Sample Reader::operator[](int64_t index) const {
  const ReaderOptions& options = state_->options;
  const int64_t epoch = state_->epoch;
  HostSample sample;
  const auto read = [&] {
    if (index < -size() || index >= size())
      fail_argument("%s: there is no sample %d among %d", state_->name, index, size());
    const int64_t own = index < 0 ? index + size() : index;
    sample = state_->read(own, SampleRng(options.seed, epoch, own), options.pin_for);
  };
  if (options.mesh) {
    CollectiveIo ranks(state_->name, options.mesh->state().require_metadata_group(state_->name),
                       "");
    ranks.require_same(absl::StrFormat("sample %d of epoch %d", index, epoch));
    ranks.agree(read);
  } else {
    read();
  }
  return sample.to_sample(Device::cpu());
}

void Reader::set_epoch(int64_t epoch) const { state_->epoch = epoch; }

void Reader::close() const { state_->source->close(); }

Reader function_reader(int64_t size, std::function<Sample(int64_t index)> read,
                       const ReaderOptions& options) {
  return make_reader("function_reader", "the function", options,
                     [&] { return std::make_unique<FunctionSource>(size, std::move(read)); });
}

}  // namespace data
}  // namespace shardtensor
