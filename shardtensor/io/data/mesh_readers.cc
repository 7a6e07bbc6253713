#include <absl/strings/str_join.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>

#include "shardtensor/base/util/file.h"
#include "shardtensor/io/data/reader_state.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/decoded_store.h"
#include "shardtensor/kernels/elementwise.h"

namespace shardtensor {

using namespace internal;

namespace {

namespace fs = std::filesystem;

using Fields = std::map<FieldPath, Field>;
using Numbers = std::vector<int64_t>;

// Adds the map `name` of a group to `fields`, with everything within it. The map is empty if the
// group lacks it. The names of members that cannot be tensors go to `left_out`.
void add_dictionary(const StoreNode& group, const std::string& name, Fields& fields,
                    std::vector<std::string>& left_out) {
  fields[{name}] = nullptr;
  const std::unique_ptr<StoreNode> dictionary = open_below(group, name, /*may_be_missing=*/true);
  if (dictionary == nullptr) return;
  if (dictionary->entry().is_array) fail_io("has an array as its %s, and needs a group", name);
  for (const StoredEntry& entry : entries_of(*dictionary)) {
    if (entry.name.empty()) continue;
    if (cannot_be_tensor(entry.problem)) {
      left_out.push_back(joined_key(name, entry.name));
      continue;
    }
    if (!entry.problem.empty()) fail_member(*dictionary, entry, joined_key(name, entry.name));
    const fs::path path = joined_key(name, entry.name);
    fields[FieldPath(path.begin(), path.end())] =
        entry.is_array ? open_below(*dictionary, entry.name) : nullptr;
  }
}

// The fields to read of one geometric mesh, which can be narrowed to some of its cells or points.
class MeshPlan {
 public:
  explicit MeshPlan(const StoreNode& group) {
    const Field points = open_below(group, "points", /*may_be_missing=*/true);
    if (points == nullptr || points->entry().shape.size() != 2)
      fail_io("has no \"points\" of two dimensions, and so is not a Mesh");
    fields_[{"points"}] = points;
    cells() = open_below(group, "cells", /*may_be_missing=*/true);
    if (cells() == nullptr) cells() = no_cells();
    const StoredEntry& stored = cells()->entry();
    if (stored.shape.size() != 2 || is_inexact(stored.dtype) || stored.shape[1] < 1 ||
        stored.shape[1] - 1 > dimensions())
      fail_io(
          "has cells of %s %s; for points in %d dimensions they are integers, with 1 to %d in each "
          "row",
          to_string(stored.dtype), to_string(stored.shape), dimensions(), dimensions() + 1);
    for (const char* name : {"point_data", "cell_data", "global_data"})
      add_dictionary(group, name, fields_, left_out_);
    for (const auto& [path, field] : fields_) {
      const int64_t rows = count_of(path[0] == "point_data" ? "points" : "cells");
      if (field != nullptr && path.size() > 1 && path[0] != "global_data" &&
          (field->entry().shape.empty() || field->entry().shape[0] != rows))
        fail_io("has %s of shape %s, and needs %d rows", in_quotes(absl::StrJoin(path, "/")),
                to_string(field->entry().shape), rows);
    }
  }

  int64_t dimensions() const { return fields_.at({"points"})->entry().shape[1]; }

  void drop_cells() {
    cells() = no_cells();
    std::erase_if(fields_, [](const auto& field) {
      return field.first[0] == "cell_data" && field.first.size() > 1;
    });
  }

  void limit(const data::MeshLimits& limits, SampleRng& rng) {
    if (limits.cells && *limits.cells < count_of("cells"))
      keep_cells(rng.window(*limits.cells, count_of("cells")));
    if (limits.points && *limits.points < count_of("points"))
      keep_points(rng.window(*limits.points, count_of("points")));
  }

  void add_to(SamplePlan& plan, const FieldPath& prefix) const {
    if (!prefix.empty()) plan.fields[prefix] = nullptr;
    for (const auto& [path, field] : fields_) {
      FieldPath whole = prefix;
      whole.insert(whole.end(), path.begin(), path.end());
      plan.fields[whole] = field;
    }
    for (const std::string& name : left_out_)
      plan.left_out.push_back(joined_key(absl::StrJoin(prefix, "/"), name));
  }

 private:
  static Field no_cells() { return field_of(Tensor::empty({0, 1}, DType::kInt64)); }
  Field& cells() { return fields_[{"cells"}]; }
  int64_t count_of(const char* name) const { return fields_.at({name})->entry().shape[0]; }

  template <typename Rows>
  void select(const char* name, const char* dictionary, const Rows& rows) {
    for (auto& [path, field] : fields_) {
      if (field != nullptr && (path[0] == name || path[0] == dictionary))
        field = rows_of(field, rows);
    }
  }

  Numbers read_vertices() {
    Numbers vertices = read_whole(*cells()).astype(DType::kInt64).to_vector<int64_t>();
    const int64_t points = count_of("points");
    for (const int64_t vertex : vertices) {
      if (vertex < 0 || vertex >= points)
        fail_io("has a cell with the vertex %d, among %d points; write it again", vertex, points);
    }
    return vertices;
  }

  void set_vertices(const Numbers& vertices) {
    const int64_t corners = cells()->entry().shape[1];
    cells() = field_of(from_vector(vertices, {std::ssize(vertices) / corners, corners})
                           .astype(cells()->entry().dtype));
  }

  void keep_cells(const RowWindow& window) {
    select("cells", "cell_data", window);
    Numbers vertices = read_vertices();
    const auto kept = std::make_shared<Numbers>(vertices);
    std::ranges::sort(*kept);
    kept->erase(std::unique(kept->begin(), kept->end()), kept->end());
    for (int64_t& vertex : vertices)
      vertex = std::ranges::lower_bound(*kept, vertex) - kept->begin();
    set_vertices(vertices);
    select("points", "point_data", kept);

    Field& weights = fields_[{"cell_data", "_measure_weights"}];
    Tensor before = weights != nullptr
                        ? read_whole(*weights)
                        : Tensor::empty({window.count}, fields_.at({"points"})->entry().dtype);
    if (weights == nullptr) before.fill(1);
    const double factor = static_cast<double>(window.length) / static_cast<double>(window.count);
    weights = field_of(applied(Function::kMultiply, DType::kFloat64, {before, factor})
                           .astype(is_inexact(before.dtype()) ? before.dtype() : DType::kFloat64));
  }

  void keep_points(const RowWindow& window) {
    Numbers vertices = read_vertices();
    for (int64_t& vertex : vertices)
      vertex = (vertex - window.start + window.length) % window.length;
    const int64_t corners = cells()->entry().shape[1];
    const auto kept = std::make_shared<Numbers>();
    Numbers kept_vertices;
    for (int64_t cell = 0; cell * corners < std::ssize(vertices); ++cell) {
      const std::span own = std::span(vertices).subspan(cell * corners, corners);
      if (std::ranges::max(own) >= window.count) continue;
      kept->push_back(cell);
      kept_vertices.insert(kept_vertices.end(), own.begin(), own.end());
    }
    select("cells", "cell_data", kept);
    set_vertices(kept_vertices);
    select("points", "point_data", window);
  }

  Fields fields_;
  std::vector<std::string> left_out_;
};

class MeshSource final : public SampleSource {
 public:
  MeshSource(const std::string& path, const std::string& pattern, bool is_domain,
             data::DomainOptions options, bool raw)
      : is_domain_(is_domain), options_(std::move(options)), raw_(raw) {
    if (std::min(options_.limits.cells.value_or(0), options_.limits.points.value_or(0)) < 0)
      fail_argument("cannot have a negative limit; give 0 or more");
    refresh_path(path);
    const bool is_one =
        fs::exists(fs::path(path) / "_tensordict") ||
        fs::exists(fs::path(path) / (is_domain ? "interior" : "points") / "zarr.json");
    paths_ = is_one ? std::vector{path.substr(0, path.find_last_not_of('/') + 1)}
                    : paths_matching(path, pattern);
  }

  int64_t size() const override { return std::ssize(paths_); }
  std::string path_of(int64_t index) const override { return paths_[index]; }

  SamplePlan plan(int64_t index, SampleRng& rng) const override {
    SamplePlan plan = {{}, {{"source_path", paths_[index]}}};
    const std::unique_ptr<StoreNode> root = open_mesh(paths_[index]);
    const std::unique_ptr<StoreNode> inner = is_domain_ ? root->open("interior") : nullptr;
    if (is_domain_ && inner == nullptr) fail_io("has no \"interior\", and so is not a DomainMesh");
    MeshPlan interior(is_domain_ ? *inner : *root);
    if (options_.drop_interior_cells) interior.drop_cells();
    interior.limit(options_.limits, rng);
    interior.add_to(plan, is_domain_ ? FieldPath{"interior"} : FieldPath());
    if (!is_domain_) return plan;

    add_dictionary(*root, "global_data", plan.fields, plan.left_out);
    plan.fields[{"boundaries"}] = nullptr;
    nn::List names;
    for (const auto& [name, boundary] : boundaries_of(*root, paths_[index], rng)) {
      if (boundary.dimensions() != interior.dimensions())
        fail_io("has a boundary %s in %d dimensions, and an interior in %d", in_quotes(name),
                boundary.dimensions(), interior.dimensions());
      boundary.add_to(plan, {"boundaries", name});
      names.emplace_back(name);
    }
    plan.metadata["boundary_names"] = names;
    return plan;
  }

 private:
  std::unique_ptr<StoreNode> open_mesh(const std::string& path) const {
    return decoded_unless(raw_, open_stored(path));
  }

  std::map<std::string, MeshPlan> boundaries_of(const StoreNode& root, const fs::path& path,
                                                SampleRng& rng) const {
    std::map<std::string, MeshPlan> boundaries;
    const std::unique_ptr<StoreNode> stored =
        options_.drop_stored_boundaries ? nullptr : root.open("boundaries");
    for (const std::string& name :
         stored != nullptr ? stored->members() : std::vector<std::string>()) {
      with_error_subject("has a boundary " + in_quotes(name) + " that", [&] {
        boundaries.emplace(name, MeshPlan(*open_below(*stored, name)))
            .first->second.limit(options_.limits, rng);
      });
    }
    const std::string folder = path.has_parent_path() ? path.parent_path() : ".";
    for (const auto& extra : options_.extra_boundaries) {
      const std::string name = in_quotes(extra.first);
      std::vector<std::string> matches;
      with_error_subject("needs the boundary " + name + " from " + in_quotes(folder) + ", which",
                         [&] { matches = paths_matching(folder, extra.second); });
      if (matches.size() > 1) {
        absl::FPrintF(
            stderr, "domain_mesh_reader: %d meshes in %s match %s for the boundary %s; taking %s\n",
            matches.size(), in_quotes(folder), in_quotes(extra.second), name,
            in_quotes(matches[0]));
      }
      with_error_subject("has a boundary " + in_quotes(matches[0]) + " that", [&] {
        boundaries.insert_or_assign(extra.first, MeshPlan(*open_mesh(matches[0])));
      });
    }
    return boundaries;
  }

  bool is_domain_;
  data::DomainOptions options_;
  bool raw_;
  std::vector<std::string> paths_;
};

}  // namespace

data::Reader data::mesh_reader(const std::string& path, const MeshLimits& limits,
                               const ReaderOptions& options) {
  return make_reader("mesh_reader", path, options, [&] {
    return std::make_unique<MeshSource>(path,
                                        options.pattern.empty() ? "**/*.pmsh" : options.pattern,
                                        /*is_domain=*/false, DomainOptions{limits}, options.raw);
  });
}

data::Reader data::domain_mesh_reader(const std::string& path, const DomainOptions& domain,
                                      const ReaderOptions& options) {
  return make_reader("domain_mesh_reader", path, options, [&] {
    return std::make_unique<MeshSource>(path,
                                        options.pattern.empty() ? "**/*.pdmsh" : options.pattern,
                                        /*is_domain=*/true, domain, options.raw);
  });
}

}  // namespace shardtensor
