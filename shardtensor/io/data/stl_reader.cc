#include <absl/strings/ascii.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <set>
#include <unordered_map>

#include "shardtensor/base/util/file.h"
#include "shardtensor/io/data/reader_state.h"
#include "shardtensor/io/data/stl.h"
#include "shardtensor/io/errors.h"

namespace shardtensor {

using namespace internal;

namespace {

// Adding 0 turns -0 into 0, so that these equal values get the same hash.
struct VertexHash {
  size_t operator()(const Vertex& vertex) const {
    Hash hash;
    for (const float value : vertex) hash.add(std::bit_cast<uint32_t>(value + 0.0F));
    return hash.value();
  }
};

std::map<std::string, Tensor> surface_of(const std::vector<Vertex>& corners) {
  std::unordered_map<Vertex, int64_t, VertexHash> numbers;
  std::vector<float> coordinates;
  std::vector<int64_t> faces;
  for (const Vertex& corner : corners) {
    const auto [entry, is_new] = numbers.emplace(corner, numbers.size());
    if (is_new) coordinates.insert(coordinates.end(), corner.begin(), corner.end());
    faces.push_back(entry->second);
  }
  std::vector<float> centers;
  std::vector<float> areas;
  std::vector<float> normals;
  for (size_t first = 0; first < corners.size(); first += 3) {
    const auto edge = [&](size_t corner, int axis) {
      return double{corners[first + corner][axis % 3]} - corners[first][axis % 3];
    };
    const auto cross = [&](int axis) {
      return edge(1, axis + 1) * edge(2, axis + 2) - edge(1, axis + 2) * edge(2, axis + 1);
    };
    const double length = std::hypot(cross(0), cross(1), cross(2));
    areas.push_back(static_cast<float>(length / 2));
    for (int axis = 0; axis < 3; ++axis) {
      centers.push_back(
          static_cast<float>(corners[first][axis] + (edge(1, axis) + edge(2, axis)) / 3));
      normals.push_back(static_cast<float>(length > 0 ? cross(axis) / length : 0));
    }
  }
  return {{"stl_coordinates", from_vector(coordinates, {numbers.size(), 3})},
          {"stl_faces", from_vector(faces, {faces.size()})},
          {"stl_centers", from_vector(centers, {areas.size(), 3})},
          {"stl_areas", from_vector(areas, {areas.size()})},
          {"surface_normals", from_vector(normals, {areas.size(), 3})}};
}

class StlSource final : public SampleSource {
 public:
  StlSource(const std::string& path, const std::string& pattern, const data::StlOptions& options)
      : fields_(options.fields) {
    for (const std::string& name : fields_) {
      if (!surface_of({}).contains(name))
        fail_argument("has no field %s, which STL files lack; see StlOptions", in_quotes(name));
    }
    refresh_path(path);
    for (const std::string& folder : paths_matching(path, pattern)) {
      if (!std::filesystem::is_directory(folder)) continue;
      // STL files sort before VTK files. A folder with only VTK files is a sample that cannot be
      // read.
      std::set<std::pair<bool, std::string>> files;
      for (const std::filesystem::directory_entry& entry :
           std::filesystem::directory_iterator(folder)) {
        const std::string name = entry.path().filename();
        const std::string ending = absl::AsciiStrToLower(entry.path().extension().string());
        const auto is_in_name = [&](const std::string& part) {
          return name.find(part) != std::string::npos;
        };
        if (std::ranges::count(std::array{".stl", ".vtp", ".vtu", ".vtk"}, ending) != 0 &&
            name[0] != '.' && std::ranges::none_of(options.exclude, is_in_name))
          files.emplace(ending != ".stl", entry.path());
      }
      if (!files.empty()) paths_.push_back(files.begin()->second);
    }
    if (paths_.empty())
      fail_io("has no folder with an STL file in it; give each sample a folder of its own");
  }

  int64_t size() const override { return std::ssize(paths_); }
  std::string path_of(int64_t index) const override { return paths_[index]; }

  SamplePlan plan(int64_t index, SampleRng& /*rng*/) const override {
    const std::string& path = paths_[index];
    if (!absl::AsciiStrToLower(path).ends_with(".stl"))
      fail_io("is of VTK, which is not supported; export it as STL");
    const std::unique_ptr<ByteSource> file = Folder().open(path);
    if (file == nullptr) fail_io("no longer exists; restore it");
    const Tensor bytes = Tensor::empty({file->size()}, DType::kUInt8);
    file->read(0, {bytes.region().data, static_cast<size_t>(file->size())});
    SamplePlan plan = {{}, file_metadata(path)};
    for (const auto& [name, tensor] : surface_of(parse_stl(
             {static_cast<const char*>(bytes.raw_data()), static_cast<size_t>(file->size())}))) {
      if (fields_.empty() || std::ranges::count(fields_, name) != 0)
        plan.fields[{name}] = field_of(tensor);
    }
    return plan;
  }

 private:
  std::vector<std::string> fields_;
  std::vector<std::string> paths_;
};

}  // namespace

data::Reader data::stl_reader(const std::string& path, const StlOptions& stl,
                              const ReaderOptions& options) {
  return make_reader("stl_reader", path, options, [&] {
    return std::make_unique<StlSource>(path, options.pattern.empty() ? "*" : options.pattern, stl);
  });
}

}  // namespace shardtensor
